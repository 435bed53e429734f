"""Lets imports and scouts ask torch whether there are GPUs, without starting a driver.

CUDA does not survive a fork, and NVML, which torch never shuts down, keeps the devices open. So while a
template imports or looks ahead, the three private functions that ask a driver are replaced. The template puts
each question once, in a child that ends with its answer.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType

from rankrun._environ.gpus import LISTS

APPLIES_TO = "torch 2.6 to 2.14"

# All that torch.cuda.is_available() and device_count() ask of a driver, each with its module.
_QUESTIONS = {
    "_cuda_getDeviceCount": "torch._C",
    "_device_count_nvml": "torch.cuda",
    "_device_count_amdsmi": "torch.cuda",
}

# These outlast a counter: torch may be out of sys.modules at the next one, and a driver takes long to start.
_real: dict[str, tuple[ModuleType, Callable[[], int]]] = {}
_answers: dict[tuple[str | None, ...], int | None] = {}


def find_out(question: str) -> bool:
    """Asks the driver, under the variables of the moment, and keeps the answer for all counters.

    Returns False if this process has no torch to ask with, as when a scout has had to import its own.
    """
    if question in _real:
        _answers[_key(question)] = _in_child(_real[question][1])
    return question in _real


class DeviceCounter:
    """Answers those questions inside a `with`.

    It is a finder only to learn that torch.cuda has loaded, which may be in the middle of a step.
    """

    def __init__(
        self,
        *,
        unknown: Callable[[str], object] = find_out,
        put_off: Callable[[Callable[[], object]], object] = lambda call: None,
    ) -> None:
        """`unknown` gets a question that has no answer yet. A scout must end there, since it cannot fork.

        `put_off` gets a call that asks again, for a rank to make: a driver reads its variables as it starts,
        so the program can tell whether an import has started it.
        """
        self._unknown, self._put_off = unknown, put_off
        self._is_open = self._has_replaced = False

    def __enter__(self) -> None:
        self._is_open = True
        sys.meta_path.insert(0, self)
        self._replace()

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for question, (module, real) in _real.items():
            setattr(module, question, real)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if not self._has_replaced:
            self._replace()

    def _replace(self) -> None:
        # A CPU build lacks the first of them, and then asks none.
        if not _real and all(hasattr(sys.modules.get(name), it) for it, name in _QUESTIONS.items()):
            for question, name in _QUESTIONS.items():
                _real[question] = sys.modules[name], getattr(sys.modules[name], question)
        for question, (module, _) in _real.items():
            setattr(module, question, partial(self._answer, question))
            self._has_replaced = True

    def _answer(self, question: str) -> int:
        module, real = _real[question]
        if not self._is_open:
            return real()  # a rank, through a reference that some module took
        if _key(question) not in _answers:
            self._unknown(question)
        self._put_off(lambda: getattr(module, question)())
        answer = _answers[_key(question)]
        return real() if answer is None else answer  # which raises what the child met


def _key(question: str) -> tuple[str | None, ...]:
    return question, *map(os.environ.get, LISTS)


def _in_child(question: Callable[[], int]) -> int | None:
    """Returns the answer, or None if the question raised."""
    ours, theirs = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of OpenBLAS's threads, and in the child of a missing driver
        if (pid := os.fork()) == 0:
            try:
                os.write(theirs, b"%d" % question())
            finally:
                os._exit(0)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        answer = pipe.read(32)
    os.waitpid(pid, 0)
    return int(answer) if answer else None
