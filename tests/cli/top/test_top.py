"""`rankrun top` on real jobs, with and without a terminal."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest
from support.running import ROOT
from support.terminal import Terminal
from support.waiting import until

pytestmark = pytest.mark.slow
IDLE = """
    import ctypes, os, time
    rank = int(os.environ["RANK"])
    if "CONTEXTS" in os.environ and rank < 5:
        cuda = ctypes.CDLL("libcuda.so.1")
        for device in os.environ["CONTEXTS"].split(",")[rank]:
            cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(None, int(device))
    print("up", flush=True)
    while not os.path.exists("go"): time.sleep(0.05)
"""
SLOW_LOADER = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, slow = torch.optim.SGD(model.parameters(), lr=0.01), dist.get_rank() == 1
    print("up", flush=True)
    while True:
        time.sleep(0.2 * slow)
        model(torch.randn(4, 8) + dist.get_rank()).sum().backward()
        optimizer.step()
"""


def cells(text):
    """The table's rows, each by the titles of its columns."""
    titles, *rows = (re.split(r"  +", line.strip()) for line in text.split("\n\n")[1].splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


@pytest.mark.torch
@pytest.mark.proof
def test_it_shows_who_waits_and_the_finding(cli):
    job = cli.start("-n", 3, cli.write(SLOW_LOADER)).wait_for("waiting for rank 1")
    text = cli.run("top").ok().stdout
    rows = cells(text)
    assert [(row["RANK"], row["LINE"]) for row in rows] == [
        ("0", "script.py:8"),
        ("1", "script.py:7"),
        ("2", "script.py:8"),
    ]
    waits = [int(row["WAITING"].removesuffix("%")) for row in rows]
    assert waits[1] < min(waits[0], waits[2])
    assert all(int(row["STEP"]) > 0 and row["STEP TIME"].endswith("s") and "GPU" not in row for row in rows)
    assert "\n\n* " in text and "waiting for rank 1" in text and "\x1b" not in text
    job.signal(signal.SIGTERM)
    job.wait()


def test_the_terminal_is_left_as_it_was(cli):
    script = cli.write(IDLE)
    job = cli.start("-n", 2, "--no-insight", script, "\x1b[2J\x07" + "é" * 99).wait_for("up", 2)
    endings = [
        (lambda terminal: terminal.type("q"), 0),
        (lambda terminal: terminal.type("\x03"), 130),
        (lambda terminal: terminal.job.signal(signal.SIGTERM), 143),
        (lambda terminal: (cli.folder / "go").touch(), 0),
    ]
    for end, status in endings:
        with Terminal(cli, "top", columns=70, env={"TERM": "xterm"}) as terminal:
            terminal.wait_for("runs with --no-insight")
            assert terminal.modes != terminal.first_modes
            end(terminal)
            assert terminal.wait() == status
            assert terminal.modes == terminal.first_modes
            before, during, after = re.split(rb"\x1b\[\?1049[hl]", terminal.data)
        assert not before and during.endswith(b"\x1b[?7h\x1b[?25h")
        assert b"\x1b[2J" not in during and b"\x07" not in during and b"script.py \\x07" in during
        frame = re.sub(r"\x1b\[[?\d]*\w", "", during.decode().split("\x1b[H")[-1]).splitlines()
        assert max(map(len, frame)) == 70 and frame[2].split() == ["RANK", "HOST", "STATE", "CPU", "MEMORY"]
    id = re.fullmatch(r"rankrun: job (\S+) has ended. `rankrun report \1` says how.\r\n", after.decode())[1]
    job.wait().ok()
    assert cli.run("top", id) == (1, "", f"rankrun: job {id} has ended.\n")
    none = "rankrun: no job is running. `rankrun ps -a` lists those that have ended.\n"
    assert cli.run("top") == (2, "", none)


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")
def test_each_rank_gets_the_gpus_that_it_really_uses(cli):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        words = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", cli.folder / name]
        subprocess.run(["cc", *words, ROOT / "tests/support/nvml_stand_in.c"], check=True, timeout=60)
    stuck = cli.folder / "stuck"
    stuck.touch()
    # Rank 1 has a stray context on rank 0's device. Rank 4 has not started CUDA, and 5 has not loaded it.
    env = {"LD_LIBRARY_PATH": str(cli.folder), "CONTEXTS": "2,21,0,3,", "NVML_STUCK": str(stuck)}
    job = cli.start("-n", 6, cli.write(IDLE), env=env).wait_for("up", 6)

    def with_nvml():
        def has_it(process):
            try:
                return any("libnvidia-ml" in part.path for part in process.memory_maps())
            except psutil.NoSuchProcess:
                return False

        return [process.cmdline()[-1] for process in job.descendants() if has_it(process)]

    assert with_nvml() == []
    assert all("GPU" not in row and row["MEMORY"] != "-" for row in cells(cli.run("top").ok().stdout))
    assert [os.path.basename(word) for word in with_nvml()] == ["nvml.py"]
    stuck.unlink()
    assert [(row["GPU"], row["GPU USE"], row["GPU MEMORY"]) for row in cells(cli.run("top").ok().stdout)] == [
        ("1", "40%", "11 GB"),
        ("2", "80%", "22 GB"),
        ("3", "-", "33 GB"),
        *[("-", "-", "-")] * 3,
    ]
    until(lambda: not with_nvml(), "the reader to end")
    (cli.folder / "go").touch()
    assert job.wait().ok().stderr == ""
