"""Lets imports ask torch whether there are GPUs, without starting a driver in the template.

CUDA does not survive a fork, and NVML, which torch never shuts down, keeps the devices open. So while the
template imports, the three private functions that ask a driver are replaced. Each question is then put in
a child that ends with its answer.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType

from rankrun._environ.gpus import LISTS

APPLIES_TO = "torch 2.6 to 2.13"

# All that torch.cuda.is_available() and device_count() ask of a driver.
_QUESTIONS = (
    ("torch._C", "_cuda_getDeviceCount"),
    ("torch.cuda", "_device_count_nvml"),
    ("torch.cuda", "_device_count_amdsmi"),
)


class DeviceCounter:
    """Answers those questions inside a `with`.

    It is a finder only to learn that torch.cuda has loaded, which may be in the middle of a step.
    """

    def __init__(self) -> None:
        self._real: dict[tuple[ModuleType, str], Callable[[], int]] = {}
        self._answers: dict[object, int] = {}

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        while self._real:
            (module, name), real = self._real.popitem()
            setattr(module, name, real)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        # A CPU build lacks the first of them, and then asks none.
        if not self._real and all(hasattr(sys.modules.get(module), name) for module, name in _QUESTIONS):
            for module, name in _QUESTIONS:
                real = self._real[sys.modules[module], name] = getattr(sys.modules[module], name)
                setattr(sys.modules[module], name, partial(self._ask, real))

    def _ask(self, real: Callable[[], int]) -> int:
        if not self._real:
            return real()  # a rank, through a reference that some module took
        key = (real, *map(os.environ.get, LISTS))
        if key not in self._answers:
            answer = _in_child(real)
            self._answers[key] = int(answer) if answer else real()  # which raises what the child met
        return self._answers[key]


def _in_child(question: Callable[[], int]) -> bytes:
    """Returns the digits of the answer, or no bytes if the question raised."""
    ours, theirs = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of OpenBLAS's threads
        pid = os.fork()
    if pid == 0:
        try:
            os.write(theirs, b"%d" % question())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        answer = pipe.read(32)
    os.waitpid(pid, 0)
    return answer
