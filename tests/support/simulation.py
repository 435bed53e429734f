"""Runs the real command against simulated nodes, since a thousand real ones do not fit on one machine."""

import contextlib
import shlex
import signal
import sys
import time
from typing import NamedTuple

import psutil

from support import simulated_agents
from support.running import ROOT
from support.simulated_agents import CULPRIT
from support.waiting import alive

RANKS_A_NODE = 8
# The soft limit that most logins have.
USUAL_LIMIT = ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"]


class Simulation(NamedTuple):
    start: float
    stacks: float
    verdict: float
    cpu: float
    memory: float
    report_lines: int


def simulate(cli, nodes, *, straggler=False):
    """Starts the job, reads its stacks and fails one rank. Checks each answer, and gives what it cost.

    With `straggler` it first goes on until that rank is found to be slow.
    """
    simulator = shlex.join([sys.executable, simulated_agents.__file__])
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
    env = {"SIMULATION_RESULT": str(result_file), "PYTHONPATH": str(ROOT / "tests")}

    began = time.perf_counter()
    job = cli.start(*words, "--log-dir=logs", "--no-python", "train", env=env, prefix=USUAL_LIMIT)
    job.wait_for("ready\n", nodes * RANKS_A_NODE)
    start = time.perf_counter() - began

    if straggler:
        job.wait_for(f"waiting for rank {CULPRIT} on", timeout=600)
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
