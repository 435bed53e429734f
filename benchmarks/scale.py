"""Many real ranks on one machine, and the real command with a thousand simulated nodes."""

import contextlib
import functools
import itertools
import shlex
import signal
import time
from typing import NamedTuple

import psutil
from support.running import Runner
from support.waiting import alive

from benchmarks.agents import CULPRIT
from benchmarks.harness import PYTHON, RANKRUN, ROOT, Failed, Row, timed

FEW, MANY, RANKS_A_NODE = 100, 1024, 8
_RUNS = 5

_GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 64
dist.destroy_process_group()
"""
_ONE_FAILS = "import os, time; time.sleep(600) if os.environ['RANK'] != '255' else os._exit(7)"
# The soft limit that most logins have.
_USUAL_LIMIT = ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"]


class Simulation(NamedTuple):
    start: float
    stacks: float
    verdict: float
    cpu: float
    memory: float
    report_lines: int


_MEASURES = {
    "start": ("Start of every rank", "s", None),
    "stacks": ("Merged stacks", "s", None),
    "verdict": ("From a failure to its verdict", "s", 1),
    "cpu": ("The driver's CPU in all", "s", None),
    "memory": ("The driver's peak memory", "MB", 300),
    "report_lines": ("The failure report", "lines", 24),
}


def rows(bench):
    def real(name, *words, expect=0):
        argv = [*_USUAL_LIMIT, *RANKRUN, *words]
        return Row(name, lambda: timed(argv, expect=expect, cwd=bench.folder), runs=3, warm_up=False)

    yield real("256 real ranks of a command", "-n", 256, "--no-python", "true")
    yield real("256 real Python ranks", "-n", 256, "-c", "pass")
    yield real("256 real Python ranks, the last of which fails", "-n", 256, "-c", _ONE_FAILS, expect=7)
    yield real("64 real ranks with a gloo all_reduce", "-n", 64, "-c", _GLOO)

    # One job gives every measure, so the rows share their runs.
    shared = functools.cache(lambda nodes, index: simulate(bench.folder, nodes))

    def reading(nodes, field, factor=1):
        indices = itertools.count()
        return lambda: getattr(shared(nodes, next(indices)), field) * factor

    for field, (name, unit, limit) in _MEASURES.items():
        settings = {"unit": unit, "limit": limit, "runs": _RUNS, "warm_up": False}
        yield Row(f"{name}, {FEW} simulated nodes of 8", reading(FEW, field), **settings)
        # The peer is the row above, grown in proportion to the nodes.
        linear = reading(FEW, field, MANY / FEW)
        yield Row(f"{name}, {MANY:,} nodes", reading(MANY, field), linear, "if linear", 1, **settings)


def simulate(folder, nodes):
    try:
        with Runner(folder) as cli:
            return _simulate(cli, nodes)
    except AssertionError as error:
        raise Failed(str(error)[-3000:]) from None


def _simulate(cli, nodes):
    simulator = shlex.join([PYTHON, str(ROOT / "benchmarks/agents.py")])
    # rankrun puts srun's options straight after the first word of --cmd.
    srun = cli.folder / cli.write(f'#!/bin/sh\nexec {simulator} "$@"', "srun")
    srun.chmod(0o755)
    result_file = cli.folder / "verdict-seconds"
    words = [
        "--via=slurm",
        f"--cmd={srun}",
        f"--hosts=node[1-{nodes}]:{RANKS_A_NODE}",
        "--local-addr=127.0.0.1",
    ]
    env = {"SIMULATION_RESULT": str(result_file)}

    began = time.perf_counter()
    job = cli.start(*words, "--log-dir=logs", "--no-python", "train", env=env, prefix=_USUAL_LIMIT)
    job.wait_for("ready\n", nodes * RANKS_A_NODE)
    start = time.perf_counter() - began

    time.sleep(0.5)  # a job is listed from shortly after its start
    began = time.perf_counter()
    stacks = cli.run("stacks", job.pid).ok().stdout
    stacks_time = time.perf_counter() - began
    assert f"Rank {CULPRIT} is" in stacks and len(stacks.splitlines()) <= 40, stacks

    driver, peak = psutil.Process(job.pid), 0
    driver.children()[0].send_signal(signal.SIGUSR1)
    deadline = time.monotonic() + 120
    while alive(driver) and time.monotonic() < deadline:
        peak = _peak_memory(job.pid) or peak
        time.sleep(0.01)
    cpu = sum(driver.cpu_times()[:2])  # it is not reaped yet
    result = job.wait(1)
    assert result.returncode == 137 and [cause["ranks"] for cause in cli.report()["causes"]] == [[CULPRIT]], (
        result
    )
    report = result.stderr[result.stderr.rindex("rankrun: job failed") :]
    lines = sum(1 + len(line) // 100 for line in report.splitlines())
    return Simulation(start, stacks_time, float(result_file.read_text()), cpu, peak, lines)


def _peak_memory(pid):
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
