"""Counts this machine's processors and accelerators, for --nproc-per-node cpu, gpu, xpu or auto."""

import functools
import os
import sys
from collections.abc import Mapping

from rankrun._environ.gpus import visible_gpus

IN_TORCH = {"gpu": "cuda", "xpu": "xpu", "auto": "accelerator"}
# Without the working folder on the path, whose files could stand in for modules.
_ASK = (
    "import sys; sys.path[:] = filter(None, sys.path); import torch; kind = torch.{}; "
    "print('\\ndevices', kind.is_available() and kind.device_count())"
)

_counted: int | None = None


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def count_devices(kind: str, env: Mapping[str, str], python: str | None = None) -> int:
    """Counts the visible GPUs. With none it asks torch, which alone knows the other makers' devices."""
    if kind not in IN_TORCH:
        return 0
    if kind != "xpu" and (gpus := visible_gpus(env)):
        return len(gpus)
    return _ask_torch(kind, python or sys.executable, frozenset(env.items()))


@functools.cache
def _ask_torch(kind: str, python: str, variables: frozenset[tuple[str, str]]) -> int:
    import subprocess

    env, argv = dict(variables), [python, "-c", _ASK.format(IN_TORCH[kind])]
    try:
        said = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError:
        return 0  # the start meets the same error, and explains it
    answer = said.stdout.rpartition(b"\ndevices ")[2].partition(b"\n")[0]
    return int(answer) if answer.isdigit() else 0


def count_for_driver(kind: str, lists: Mapping[str, str]) -> None:
    """Counts before an agent connects, since a slow import of torch would outlast its lease."""
    global _counted
    _counted = count_devices(kind, {**os.environ, **lists})


def offered() -> int:
    """Returns the count that an agent tells its driver."""
    return len(visible_gpus(os.environ)) if _counted is None else _counted
