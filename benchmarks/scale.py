"""Many real ranks on one machine, and the real command with a thousand simulated nodes."""

import functools
import itertools

from support.running import Runner
from support.simulation import USUAL_LIMIT, simulate

from benchmarks.harness import RANKRUN, Failed, Row, timed

FEW, MANY = 100, 1024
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
        argv = [*USUAL_LIMIT, *RANKRUN, *words]
        return Row(name, lambda: timed(argv, expect=expect, cwd=bench.folder), runs=3, warm_up=False)

    yield real("256 real ranks of a command", "-n", 256, "--no-python", "true")
    yield real("256 real Python ranks", "-n", 256, "-c", "pass")
    yield real("256 real Python ranks, the last of which fails", "-n", 256, "-c", _ONE_FAILS, expect=7)
    yield real("64 real ranks with a gloo all_reduce", "-n", 64, "-c", _GLOO)

    # One job gives every measure, so the rows share their runs.
    shared = functools.cache(lambda nodes, index: _measure(bench.folder, nodes))

    def reading(nodes, field, factor=1):
        indices = itertools.count()
        return lambda: getattr(shared(nodes, next(indices)), field) * factor

    for field, (name, unit, limit) in _MEASURES.items():
        settings = {"unit": unit, "limit": limit, "runs": _RUNS, "warm_up": False}
        yield Row(f"{name}, {FEW} simulated nodes of 8", reading(FEW, field), **settings)
        # The peer is the row above, grown in proportion to the nodes.
        linear = reading(FEW, field, MANY / FEW)
        yield Row(f"{name}, {MANY:,} nodes", reading(MANY, field), linear, "if linear", 1, **settings)


def _measure(folder, nodes):
    try:
        with Runner(folder) as cli:
            return simulate(cli, nodes)
    except AssertionError as error:
        raise Failed(str(error)[-3000:]) from None
