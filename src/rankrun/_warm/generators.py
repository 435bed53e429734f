"""Keeps the global random generators as in a cold rank: its own, unless something has seeded them."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rankrun._warm.origins import whole
from rankrun._warm.shims import built_in

MODULES = ("random", "numpy.random", "torch", "sympy.core.random")
_BLOCK = 624  # words in the state of a Mersenne Twister
_MOST_BLOCKS = 2000


def reseed(name: str) -> None:
    if module := whole(name):
        (module.default_generator if name == "torch" else module).seed()


class GeneratorWatch:
    """Remembers the state in which it first found each generator."""

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}
        self.look()

    def look(self) -> None:
        """Call it whenever one of the modules may have been loaded."""
        for name in MODULES[:3]:
            if name not in self._first and (state := _state(name)) is not None:
                self._first[name] = state

    def used(self) -> list[str]:
        """Names the generators that have been seeded or drawn from since."""
        return [name for name, first in self._first.items() if _state(name) not in (first, None)]

    def seeded(self) -> dict[str, Callable[[], object]]:
        """Gives, for each generator that has been seeded since, a function that restores its state."""
        return {
            name: _restorer(name) for name in self.used() if not _follows(self._first[name], _state(name))
        }


def _state(name: str) -> Any:
    """Returns what stands for the seed, and then what drawing changes."""
    module = whole(name)
    try:
        if name == "torch":
            generator = module.default_generator
            state = generator.get_state()  # read with no operator, which a tracer or a profiler would record
            return generator.initial_seed(), ctypes.string_at(state.data_ptr(), 128)
        if name == "random":
            words = module.getstate()[1]
            return words[:_BLOCK], words[_BLOCK]
        _, words, position, *_ = module.get_state()
        return tuple(words.tolist()), position
    except Exception:
        return None  # it is absent, half loaded, or another module of that name


def _follows(first: Any, last: Any) -> bool:
    """Whether drawing alone can have led from one state to the other."""
    if first[0] == last[0] or isinstance(first[0], int):
        return bool(first[0] == last[0])
    twin = built_in.mersenne_twister()
    twin.setstate((*first[0], _BLOCK))
    for _ in range(_MOST_BLOCKS):
        twin.getrandbits(32 * _BLOCK)
        if twin.getstate()[:_BLOCK] == last[0]:
            return True
    return False


def _restorer(name: str) -> Callable[[], object]:
    module = sys.modules[name]
    if name == "random":
        return partial(module.setstate, module.getstate())
    owner = module.default_generator if name == "torch" else module
    return partial(owner.set_state, owner.get_state())
