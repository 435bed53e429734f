"""Function calls, memory and overhead on one machine."""

import contextlib
import subprocess
import time

import psutil

from benchmarks.harness import PYTHON, RANKRUN, ROOT, TORCHRUN, Failed, Row, stop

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
# Takes some steps for each line. So two jobs can take short turns, which the machine's drift hits alike.
_STEPS = """
import itertools, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
store = dist.distributed_c10d._get_default_store()
for turn in map(str, itertools.count()):
    if dist.get_rank() == 0:
        input()
        store.set(turn, "")
    store.wait([turn])
    start = time.perf_counter()
    for _ in range(150):
        optimizer.zero_grad()
        model(torch.rand(64, 256)).sum().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print("said", (time.perf_counter() - start) / 150)
"""


def rows(bench):
    folder = bench.folder
    for name, source in {"caller.py": _CALLER, "idle.py": _IDLE, "steps.py": _STEPS}.items():
        (folder / name).write_text(source)

    def beside_torchrun(name, measure, ranks, words, **settings):
        def side(launcher):
            return lambda: measure([*launcher, "--nproc-per-node", str(ranks), *words], cwd=folder)

        return Row(name, side(RANKRUN), side([*TORCHRUN, "--log-dir", "peer-logs"]), "torchrun", **settings)

    with (
        _caller([PYTHON, "caller.py", "rankrun"], folder) as ours,
        _caller([TORCHRUNX_PYTHON, "caller.py", "torchrunx"], folder) as peer,
    ):
        yield Row("One more function call with an all_reduce, 4 ranks", ours, peer, "torchrunx", ratio=60)
        yield Row("The same call many times, for its tail", ours, runs=400)
    name = "Memory (PSS) of an 8-rank job with a group"
    yield beside_torchrun(name, _memory, 8, ["idle.py"], ratio=4, runs=3, unit="MB", warm_up=False)
    steps = ["--nproc-per-node", "2", "steps.py"]
    with _caller([*RANKRUN, *steps], folder) as ours, _caller([*TORCHRUN, *steps], folder) as peer:
        # Runs of one launcher differ by a few percent, so that is what "no slower" has to allow.
        yield Row("One step of a running DDP job, 2 ranks", ours, peer, "torchrun", ratio=0.95, runs=40)
    name = "CPU of the supervisor of an idle 4-rank job"
    yield beside_torchrun(name, _idle_cpu, 4, ["idle.py"], limit=1, runs=2, unit="%", warm_up=False)


@contextlib.contextmanager
def _caller(argv, folder):
    """Gives a function that times one call. The first call of a process pays for the imports, uncounted."""
    with contextlib.ExitStack() as stack:
        process = None

        def call():
            nonlocal process
            if process is None or process.poll() is not None:
                process = stack.enter_context(_running(argv, cwd=folder))
                _ask(process)
            return _ask(process)

        yield call


def _ask(process):
    print(file=process.stdin, flush=True)
    return _said(process)


@contextlib.contextmanager
def _running(argv, **options):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        process = subprocess.Popen(argv, text=True, **streams, **options)
    except FileNotFoundError:
        raise Failed(f"{argv[0]} is missing: `make bench` installs it") from None
    with process:
        try:
            yield process
        finally:
            stop(process)


def _said(process):
    lines = []
    for line in process.stdout:
        if line.startswith("said "):
            return float(line.split()[1])
        lines.append(line)
    process.wait()
    raise Failed("".join(lines[-20:]))


def _memory(argv, **options):
    with _running(argv, **options) as process:
        _said(process)
        time.sleep(2)  # so that whatever a launcher starts late counts too
        return sum(member.memory_full_info().pss for member in _family(process)) / 1e6


def _idle_cpu(argv, seconds=10, **options):
    """Of every process but the ranks, in percent of one core."""
    with _running(argv, **options) as process:
        _said(process)
        time.sleep(2)
        supervisors = [member for member in _family(process) if member.children()]
        before = sum(sum(member.cpu_times()[:2]) for member in supervisors)
        time.sleep(seconds)
        return (sum(sum(member.cpu_times()[:2]) for member in supervisors) - before) / seconds * 100


def _family(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]
