"""What insight costs a training step, and the driver of a very large job."""

import statistics
from functools import partial

from support.running import Runner
from support.simulation import simulate

from benchmarks.harness import RANKRUN, Row
from benchmarks.turns import TAKING_TURNS, caller

_MODELS = {"a small model": (256, 4, 64, 100), "100M parameters": (2048, 24, 8, 1)}


def rows(bench):
    (bench.folder / "steps.py").write_text(TAKING_TURNS)
    for name, sizes in _MODELS.items():
        slowdown = partial(_slowdown, bench, sizes)
        yield Row(
            f"A step of {name}, slower than with --no-insight", slowdown, limit=1, unit="%", warm_up=False
        )

    def memory():
        with Runner(bench.folder) as cli:
            return simulate(cli, 1024, straggler=True).memory

    name = "The driver's peak memory, as it finds a straggler among 8,192 simulated ranks"
    yield Row(name, memory, limit=300, runs=1, unit="MB", warm_up=False)


def _slowdown(bench, sizes):
    """Each run starts both jobs anew, since two like jobs can differ for good by more than the target."""
    words, ratios = ["-n", "2", "steps.py", *map(str, sizes)], []
    with (
        caller([*RANKRUN, *words], bench.folder) as ours,
        caller([*RANKRUN, "--no-insight", *words], bench.folder) as peer,
    ):
        for turn in range(10 if bench.quick else 30):
            seconds = {side: side() for side in ((ours, peer) if turn % 2 else (peer, ours))}
            ratios.append(seconds[ours] / seconds[peer])
    return 100 * (statistics.median(ratios) - 1)
