"""Function calls, memory and overhead on one machine."""

import time

import psutil

from benchmarks.harness import PYTHON, RANKRUN, ROOT, TORCHRUN, Row
from benchmarks.turns import TAKING_TURNS, caller, running, said

TORCHRUNX_PYTHON = ROOT / ".venv-torchrunx/bin/python"

# Makes one call for each line that it reads, and prints how long that took.
_CALLER = """
import sys, time, torch, torch.distributed as dist

def work():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()

def serve(call):
    for _ in sys.stdin:
        start = time.perf_counter()
        assert call() == [4.0] * 4
        print("said", time.perf_counter() - start, flush=True)

if __name__ == "__main__" and sys.argv[1] == "rankrun":
    import rankrun
    with rankrun.Launcher(4, backend="gloo") as launcher:
        serve(lambda: launcher.run(work))
elif __name__ == "__main__":
    import torchrunx
    launcher = torchrunx.Launcher(["localhost"], 4, backend="gloo", extra_env_vars={"OMP_NUM_THREADS": "1"})
    serve(lambda: launcher.run(work).results["localhost"])
"""
_IDLE = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.barrier()
if dist.get_rank() == 0:
    print("said 0")
time.sleep(600)
"""


def rows(bench):
    folder = bench.folder
    for name, source in {"caller.py": _CALLER, "idle.py": _IDLE, "steps.py": TAKING_TURNS}.items():
        (folder / name).write_text(source)

    def beside_torchrun(name, measure, ranks, words, **settings):
        def side(launcher):
            return lambda: measure([*launcher, "--nproc-per-node", str(ranks), *words], cwd=folder)

        return Row(name, side(RANKRUN), side([*TORCHRUN, "--log-dir", "peer-logs"]), "torchrun", **settings)

    with (
        caller([PYTHON, "caller.py", "rankrun"], folder) as ours,
        caller([TORCHRUNX_PYTHON, "caller.py", "torchrunx"], folder) as peer,
    ):
        yield Row("One more function call with an all_reduce, 4 ranks", ours, peer, "torchrunx", ratio=60)
        yield Row("The same call many times, for its tail", ours, runs=400)
    name = "Memory (PSS) of an 8-rank job with a group"
    yield beside_torchrun(name, _memory, 8, ["idle.py"], ratio=4, runs=3, unit="MB", warm_up=False)
    steps = ["--nproc-per-node", "2", "steps.py", "256", "4", "64", "150"]
    with caller([*RANKRUN, *steps], folder) as ours, caller([*TORCHRUN, *steps], folder) as peer:
        # Runs of one launcher differ by a few percent, so that is what "no slower" has to allow.
        yield Row("One step of a running DDP job, 2 ranks", ours, peer, "torchrun", ratio=0.95, runs=40)
    name = "CPU of the supervisor of an idle 4-rank job"
    yield beside_torchrun(name, _idle_cpu, 4, ["idle.py"], limit=1, runs=2, unit="%", warm_up=False)


def _memory(argv, **options):
    with running(argv, **options) as process:
        said(process)
        time.sleep(2)  # so that whatever a launcher starts late counts too
        return sum(member.memory_full_info().pss for member in _family(process)) / 1e6


def _idle_cpu(argv, seconds=10, **options):
    """Of every process but the ranks, in percent of one core."""
    with running(argv, **options) as process:
        said(process)
        time.sleep(2)
        supervisors = [member for member in _family(process) if member.children()]
        before = sum(sum(member.cpu_times()[:2]) for member in supervisors)
        time.sleep(seconds)
        return (sum(sum(member.cpu_times()[:2]) for member in supervisors) - before) / seconds * 100


def _family(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]
