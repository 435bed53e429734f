"""Keeps programs running, and has them work one turn at a time."""

import contextlib
import subprocess

from benchmarks.harness import Failed, stop

# Takes some steps for each line. So two jobs can take short turns, which the machine's drift hits alike.
TAKING_TURNS = """
import itertools, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
width, depth, batch, steps = map(int, sys.argv[1:])
layers = [layer for _ in range(depth) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
store = dist.distributed_c10d._get_default_store()
for turn in map(str, itertools.count()):
    if dist.get_rank() == 0:
        input()
        store.set(turn, "")
    store.wait([turn])
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.rand(batch, width)).sum().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print("said", (time.perf_counter() - start) / steps)
"""


@contextlib.contextmanager
def caller(argv, folder):
    """Gives a function that times one call. The first call of a process pays for the imports, uncounted."""
    with contextlib.ExitStack() as stack:
        process = None

        def call():
            nonlocal process
            if process is None or process.poll() is not None:
                process = stack.enter_context(running(argv, cwd=folder))
                _ask(process)
            return _ask(process)

        yield call


def _ask(process):
    print(file=process.stdin, flush=True)
    return said(process)


@contextlib.contextmanager
def running(argv, **options):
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


def said(process):
    lines = []
    for line in process.stdout:
        if line.startswith("said "):
            return float(line.split()[1])
        lines.append(line)
    process.wait()
    raise Failed("".join(lines[-20:]))
