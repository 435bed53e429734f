"""One job for each seed, with a random fault at a random moment on a random transport."""

import contextlib
import random
import signal
import textwrap
import time
from typing import NamedTuple

import psutil
from cluster.ways import WAYS, Way

from support import faults
from support.leaks import Watch
from support.running import RANKRUN, Runner
from support.waiting import until

TRANSPORTS = ("local", *WAYS, "join")
_SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
_SUDDEN = ("hard-exit", "segfault", "abort", "killed", "terminated")  # these can strike after the program

# Without torch the ranks pass bytes around a ring of sockets, so that they too suffer from a peer's end.
_RING = """
import socket
server, right = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind(f"ring-{rank}")
server.listen()
while right.connect_ex(f"ring-{(rank + 1) % size}"):
    time.sleep(0.005)
left = server.accept()[0]
def step():
    right.sendall(b"x")
    if not left.recv(1):
        raise ConnectionResetError("the neighbour has gone")
"""
_GLOO = """
import torch.distributed as dist
dist.init_process_group("gloo")
step = dist.barrier
"""
_PROGRAM = """
import atexit, os, resource, signal, subprocess, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def strike():
{code}
def at(moment):
    if (rank, moment) == ({culprit}, {moment!r}):
        atexit.register(strike) if moment == "teardown" else strike()
if rank == {parent}:
    subprocess.run(["sh", "-c", "setsid sleep 600 &"])
at("start")
{group}
for number in range(20):
    step()
    at(f"step {{number}}")
    print("step", number)
step()
at("end")
at("teardown")
"""


class Job(NamedTuple):
    seed: int
    transport: str
    ranks: int
    start: str
    gloo: bool
    fault: str  # a name in the table of faults, a signal to rankrun, or one of the others below
    culprit: int
    moment: str | float  # a place in the program, or seconds after the job began


def draw(seed, transports=TRANSPORTS, gloo=True):
    rng = random.Random(seed)
    transport = rng.choice([*transports, *["local"] * (len(transports) - 1)])
    ranks = rng.randint(1, 6) if transport == "local" else faults.RANKS
    with_gloo = rng.random() < 0.05 and gloo and ranks > 1
    step, delay = f"step {rng.randrange(20)}", rng.expovariate(5 if transport == "local" else 1.5)
    own = [row.name for row in faults.FAULTS if row.status == "failed" and not (row.everyone or row.gloo)]
    choices = [(name, rng.choice(["start", step, step, "end"])) for name in own]
    choices += [(rng.choice(_SUDDEN), "teardown")]
    if transport != "join":  # where there is one rankrun to disturb
        choices += [("none", ""), ("agent-killed", rng.choice(["start", step]))]
        choices += [(name, delay) for name in (*_SIGNALS, "time-is-up")]
    choices += [("anything-killed", delay)] * 3 * (transport == "local")
    choices += [("gloo-slow-finally", step), ("gloo-left-early", step)] * 3 * with_gloo
    fault, moment = rng.choice(choices)
    start = rng.choice(["--cold", "--preload=torch" if with_gloo else "--preload=socket"])
    return Job(seed, transport, ranks, start, with_gloo, fault, rng.randrange(ranks), moment)


def run(job, folder, cluster=None):
    """Raises AssertionError if the job hangs, leaves a process, or gets the wrong verdict."""
    watch = Watch(folder)
    try:
        with Runner(folder) as cli:
            if job.transport == "join":
                _run_joined(job, cli, cluster)
            else:
                _run(job, cli, watch, cluster)
        if job.transport != "local":  # a scheduler takes its own time to end a step
            until(lambda: not any(map(cluster.processes, cluster.hosts)), "the nodes' processes to end", 30)
    finally:
        left = watch.end_leaked_processes()
    assert not left, left


def _run(job, cli, watch, cluster):
    way = WAYS.get(job.transport, Way(("-n", job.ranks)))
    prefix = [] if job.transport == "local" else cluster.command("login", way.around)
    options = [f"--timeout={job.moment}"] if job.fault == "time-is-up" else []
    options.append("--leftovers=kill")
    started = cli.start(
        *way.words, *options, job.start, "--log-dir=logs", cli.write(_program(job)), prefix=prefix
    )
    if job.fault in (*_SIGNALS, "anything-killed"):
        until(lambda: (cli.folder / "logs").exists() or started.popen.poll() is not None, "the job to begin")
        time.sleep(job.moment)
        _interfere(job, watch)
    result = started.wait()
    assert "Traceback" not in result.stderr or "Fatal Python error" in result.stderr or job.gloo, result
    if job.fault == "SIGKILL":
        return
    report = cli.report()
    blamed = [(cause["kind"], cause["ranks"]) for cause in report["causes"]]
    if job.fault in faults.BY_NAME:
        _verify(job, result, report)
    elif job.fault == "time-is-up":
        assert (result.returncode, report["status"]) in ((0, "ok"), (124, "timeout")), result
    elif job.fault == "agent-killed":
        host = report["ranks"][job.culprit]["host"]
        neighbours = [rank["rank"] for rank in report["ranks"] if rank["host"] == host]
        assert result.returncode == 125 and len(blamed) == 1, result
        assert job.culprit in blamed[0][1] and set(blamed[0][1]) <= set(neighbours), result
    elif job.fault == "anything-killed":
        assert result.returncode in (0, 125, 137), result
        assert {kind for kind, _ in blamed} <= {"signal", "start", "node_lost"} and len(blamed) <= 1, result
    elif job.fault == "none":
        assert (result.ok().stdout.count("step"), blamed) == (20 * job.ranks, []), result
    else:  # the job may have ended before the signal came, or rankrun may have been on its way out
        number = signal.Signals[job.fault]
        assert result.returncode in (128 + number, *[0, -number] * (report["status"] == "ok")), result
        assert not blamed, result


def _run_joined(job, cli, cluster):
    words = ["--nnodes=2", "--master-addr=node1", "--master-port=29600", job.start, cli.write(_program(job))]
    nodes = {}
    for node in random.Random(job.seed).sample(range(2), 2):
        own = [f"--node-rank={node}", f"--nproc-per-node={2 - node}", f"--log-dir=logs{node}"]
        nodes[node] = cli.start(*own, *words, prefix=cluster.command(cluster.nodes[node], []))
    for node, started in nodes.items():
        _verify(job, started.wait(), cli.report(f"logs{node}"))


def _verify(job, result, report):
    faults.verify(faults.BY_NAME[job.fault], result, report, job.ranks, job.culprit)


def _program(job):
    row = faults.BY_NAME.get(job.fault)
    code = row.code if row else "os.kill(os.getppid(), 9); time.sleep(600)"
    return _PROGRAM.format(
        code=textwrap.indent(code.strip(), "    "),
        culprit=job.culprit,
        moment=job.moment,
        parent=job.seed % (2 * job.ranks),
        group=_GLOO if job.gloo else _RING,
    )


def _interfere(job, watch):
    """The watch knows only this job's processes."""
    drivers = []
    for process in watch.processes():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:2] == RANKRUN:
                drivers.append((len(process.parents()), process))
    if not drivers:
        return
    driver = min(drivers, key=lambda pair: pair[0])[1]  # any other is a child about to exec
    with contextlib.suppress(psutil.NoSuchProcess):
        if job.fault in _SIGNALS:
            driver.send_signal(signal.Signals[job.fault])
        elif below := [one for one in driver.children(recursive=True) if one.name() not in ("sh", "sleep")]:
            random.Random(job.seed).choice(below).kill()
