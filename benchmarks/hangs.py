"""How soon a deadlock is reported, how quick a look is, and what watching costs a healthy job."""

import os
import subprocess
import time
from contextlib import contextmanager

import psutil

from benchmarks.harness import PYTHON, RANKRUN, Failed, Row, finished, stop, timed

DEADLOCK = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(2500):  # fills the flight recorder, which makes reading it slowest
    dist.all_reduce(torch.ones(1))
print("stuck at", time.time(), flush=True)
dist.barrier() if dist.get_rank() == 2 else dist.all_reduce(torch.ones(1))
"""
LOOP = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
tensor, calls = torch.zeros(1), int(sys.argv[1])
dist.barrier()
start = time.perf_counter()
for _ in range(calls):
    dist.all_reduce(tensor)
if dist.get_rank() == 0:
    print("each", (time.perf_counter() - start) / calls * 1e6)
"""
IDLE = "import time; print('up', flush=True); time.sleep(3600)"
UNWATCHED = """
from rankrun._cli.main import main
from rankrun._observers import standard
standard.standard_observers = lambda: []
main()
"""


def rows(bench):
    (bench.folder / "deadlock.py").write_text(DEADLOCK)
    (bench.folder / "loop.py").write_text(LOOP)
    env = {**os.environ, "XDG_STATE_HOME": str(bench.folder / "state")}
    options = {"cwd": bench.folder, "env": env}

    def deadlock():
        _, text = finished([*RANKRUN, "-n", 4, "--timeout", 120, "deadlock.py"], expect=124, **options)
        if "deadlocked" not in text:
            raise Failed(text)
        return time.time() - min(_figures(text, "stuck at"))

    yield Row("Deadlock to report and exit, 4 ranks", deadlock, limit=5)

    def loop(launcher):
        words = [*launcher, "-n", 2, "loop.py", 4000 if bench.quick else 20000]
        return lambda: _figures(finished(words, **options)[1], "each")[0]

    # The least ratio allows for the spread between two runs of the same loop.
    unwatched = loop([PYTHON, "-c", UNWATCHED])
    yield Row(
        "A small all_reduce, watched", loop(RANKRUN), unwatched, "unwatched", ratio=0.9, runs=9, unit="us"
    )

    def stacks():
        with _idle_job(64, options):
            return timed([*RANKRUN, "stacks"], **options)

    yield Row("The first rankrun stacks, 64 ranks", stacks, limit=1, runs=5)

    def idle_cost():
        with _idle_job(64, options) as job:
            time.sleep(3)
            helpers = [one for one in (job, *job.children(recursive=True)) if "RANK" not in one.environ()]
            before, seconds = sum(map(_processor_time, helpers)), 5 if bench.quick else 30
            time.sleep(seconds)
            return 100 * (sum(map(_processor_time, helpers)) - before) / seconds

    yield Row(
        "A core's share for watching 64 idle ranks", idle_cost, limit=1, runs=3, unit="%", warm_up=False
    )


@contextmanager
def _idle_job(ranks, options):
    argv = [*RANKRUN, "-n", str(ranks), "--cold", "-c", IDLE]
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options
    ) as job:
        try:
            if not all(job.stdout.readline() for _ in range(ranks)):
                raise Failed("the idle job did not start")
            yield psutil.Process(job.pid)
        finally:
            stop(job)


def _figures(text, words):
    return [float(line.removeprefix(words)) for line in text.splitlines() if line.startswith(words)]


def _processor_time(process):
    return sum(process.cpu_times()[:2])
