"""Feeds one of rankrun's parsers seeded nonsense, under a cap on time and memory.

    python fuzzers.py PARSER [SEED [ROUNDS]]

Every input must give a result or the parser's own error. It prints how many gave which.
"""

import collections
import json
import random
import resource
import struct
import subprocess
import sys
import tempfile

from rankrun._base.errors import UsageError
from rankrun._environ import hostlist, slurm
from rankrun._plan.hostfile import read_hostfile
from rankrun._plan.hosts import parse_hosts, place
from rankrun._wire import messages
from rankrun._wire.codec import WireError
from rankrun._wire.frames import VERSION, Decoder, frames
from rankrun._wire.presence import Hello
from rankrun._wire.secret import Handshake

MEMORY = 768 << 20
CPU_SECONDS = 40

PIECES = [
    *"[]-,:=@+#()x \t\r\n\0\xa0\ufeff\u0663\u00b2\udcff",
    "0",
    "1",
    "9",
    "node",
    "slots",
    "gpus",
    "(x",
    "::",
]
NUMBERS = ["0", "-1", "999", "1000001", str(2**31), str(10**18 - 1), "9" * 5000, "1e3", "1_0"]


def damaged(rng, text):
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        piece = rng.choice(rng.choice([PIECES, PIECES, NUMBERS]))
        # Long runs find the patterns that backtrack, and the sizes that multiply.
        repeats = 200_000 // len(piece) if rng.random() < 0.02 else 1
        text = text[:at] + piece * repeats + text[at + rng.randrange(3) :]
    return text


def fuzz_hostlists(rng):
    text = damaged(
        rng, rng.choice(["n[1-4,07]x[1-3],login", "a:4,b[1-8]:2,c:gpus=0+2", "u@[fd00::1]:2,fd00::2"])
    )
    if rng.random() < 0.5:
        assert len(hostlist.expand(text)) == hostlist.count(text) <= hostlist.MAX_HOSTS
    else:
        assert all(host.slots for host in place(parse_hosts(text), None, None))


def fuzz_hostfiles(rng):
    forms = [
        "a slots=2 max_slots=4\nb slots=1\n",
        "n[1-3]:2 # x\r\nb\r\n",
        "a 4 all.q@a UNDEFINED\n",
        "a gpus=0+1",
    ]
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    with tempfile.NamedTemporaryFile() as file:
        file.write(
            damaged(rng, rng.choice(forms)).encode(encoding, "surrogatepass")[: rng.choice([None, -1])]
        )
        file.flush()
        assert all(host.name.isprintable() for host in read_hostfile(file.name))


def fuzz_slurm(rng):
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_TASKS_PER_NODE": "4,1(x2)"}
    if rng.random() < 0.6:
        env |= {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[1-3]", "SLURM_STEP_TASKS_PER_NODE": "4,1(x2)"}
        env |= {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0"}
    optional = {
        "SLURM_NTASKS": "6",
        "SLURM_STEP_NUM_TASKS": "6",
        "SLURM_GTIDS": "0,1,2,3",
        "SLURM_NNODES": "3",
    }
    env |= {name: value for name, value in optional.items() if rng.random() < 0.4}
    name = rng.choice(sorted(env))
    env[name] = damaged(rng, env[name])
    if allocation := slurm.allocation(env):
        assert len(allocation.hosts) == len(allocation.tasks)
    if step := slurm.step(env):
        assert step.node_ranks[step.local_rank] == step.rank


def fuzz_frames(rng):
    sent = [
        (messages.Output(1, 2), rng.randbytes(rng.randrange(40))),
        (Hello("1", "a", "3.10"), b""),
    ]
    stream = bytearray(b"".join(frame for item in sent for frame in frames(*item)))
    if rng.random() < 0.5:
        header = rng.choice(['{"Hello":["a","b",{"":[1]}]}', '{"Beat":[1.5]}', "[" * 100_000, '{"Input":[]}'])
        header = damaged(rng, header).encode(errors="replace")
        stream[:0] = struct.pack(">BBII", VERSION, rng.randrange(3), len(header), 0) + header
    stream, decoder = garbled(rng, stream, rng.randrange(3)), Decoder(payloads=rng.random() < 0.9)
    size = rng.choice([1, 7, 4096]) if len(stream) < 1000 else 4096
    for at in range(0, len(stream), size):
        decoder.feed(stream[at : at + size])
        while decoder.next():
            pass


def fuzz_handshakes(rng):
    """Whatever gets through a damaged connection is what was sent."""
    agent, driver = Handshake(b"key", 7), Handshake(b"key")
    flight = agent.step(b"")
    for end in (driver, agent) * 3:
        flight, size = garbled(rng, flight, rng.random() < 0.1), rng.choice([7, 4096])
        pieces = (flight[at : at + size] for at in range(0, len(flight), size))
        flight = b"".join(end.step(piece) for piece in pieces if not end.proven)
    if driver.proven:
        assert (driver.node, driver.tls.binding) == (7, agent.tls.binding)
    if agent.proven:
        sent = rng.randbytes(rng.choice([1, 40_000]))
        assert sent.startswith(driver.tls.decrypt(garbled(rng, agent.tls.encrypt(sent), rng.randrange(2))))


def garbled(rng, data, times):
    data = bytearray(data)
    for _ in range(times):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def main(parser, seed="0", rounds="2000"):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS * (1 + int(rounds) // 5000),) * 2)
    refusal = WireError if parser in ("frames", "handshakes") else UsageError
    outcomes = collections.Counter()
    for number in range(int(rounds)):
        try:
            globals()[f"fuzz_{parser}"](random.Random(f"{seed}/{number}"))
            outcomes["accepted"] += 1
        except refusal as error:
            assert len(str(error)) < 1000 and str(error).isprintable(), f"round {number}: {error!r}"
            outcomes["refused"] += 1
    print(json.dumps(outcomes))


def check(parser, rounds=2000):
    """Fuzzes in a process of its own, for the caps. Both outcomes must be common, or it has shown little."""
    argv = [sys.executable, __file__, parser, "0", str(rounds)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    assert min(outcomes["accepted"], outcomes["refused"]) > 100, outcomes


if __name__ == "__main__":
    main(*sys.argv[1:])
