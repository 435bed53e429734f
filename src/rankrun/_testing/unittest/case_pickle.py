"""Pickles a test method with its instance, and with what setUp and setUpClass have put there."""

import sys
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan
from rankrun._model.stacks import is_library
from rankrun._rank.function import load_call
from rankrun._testing.shims import unittest_state
from rankrun._testing.unittest import bodies


class LeftBehind:
    """Stands for an attribute that cannot be pickled, since the test may never use it."""

    def __init__(self, name: str, why: str) -> None:
        vars(self)["_facts"] = name, why

    def __reduce__(self) -> tuple[Any, ...]:
        return LeftBehind, vars(self)["_facts"]

    def __getattr__(self, _: str) -> NoReturn:
        raise AttributeError(repr(self))

    def __repr__(self) -> str:
        name, why = vars(self)["_facts"]
        return f"self.{name} did not reach the ranks, as it cannot be pickled ({why}). Make it in the test."

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(repr(self))

    __call__ = __enter__ = __exit__ = __iter__ = __getitem__ = __len__ = __bool__ = _refuse


def pack(
    body: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    backend: str | None,
) -> tuple[bytes, PreloadPlan | None]:
    """Returns a test's pickle, and what to preload. Raises TypeError for a bad body or argument."""
    from rankrun._launcher import packing

    case = bodies.case_of(args)

    def attempt(function: Any) -> tuple[bytes, PreloadPlan | None]:
        data = list(_class_data(type(case))) if case is not None else []
        # No keyword can be empty, so the class's data rides under that name.
        return packing.pack(function, args, {**kwargs, "": data}, options, backend)

    if case is None:
        return attempt(body)
    with ExitStack() as restore:
        restore.enter_context(unittest_state.without_runner(case))
        try:
            return attempt(bodies.travelling(body, args))
        except TypeError:
            _leave_behind(case, restore)
        return attempt(bodies.travelling(body, args))


def unpack(payload: bytes) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
    """Rebuilds the call in a rank, and gives the class there the data that it had in the caller."""
    body, args, kwargs = load_call(payload)
    for cls, name, value in kwargs.pop(""):
        if not isinstance(value, LeftBehind) or vars(cls).get(name) is None:
            setattr(cls, name, value)
    if (case := bodies.case_of(args)) is not None:
        unittest_state.forget_runner(case)
    return body, args, kwargs


def _class_data(cls: type) -> Iterator[tuple[type, str, object]]:
    """Yields the attributes that are no code, of the class and of the program's own bases."""
    for base in cls.__mro__[:-1]:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if base is cls or not (base.__module__.startswith("unittest") or is_library(file)):
            for name, value in list(vars(base).items()):
                is_code = isinstance(value, type) or hasattr(type(value), "__get__")
                if not (is_code or name.startswith("__") or name in unittest_state.OF_A_CLASS):
                    yield base, name, value


def _leave_behind(case: unittest.TestCase, restore: ExitStack) -> None:
    """Puts a LeftBehind in place of each attribute that cannot be pickled, until `restore` is closed."""
    import cloudpickle

    class AttributePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> str | None:
            """Judges each attribute alone, even one that refers back to the test."""
            return "test" if item is case or any(item is base for base in type(case).__mro__) else None

    def stand_in(name: str, value: object) -> LeftBehind | None:
        try:
            AttributePickler(_Nowhere()).dump(value)
        except Exception as error:
            return LeftBehind(name, str(error))
        return None

    for name, value in list(vars(case).items()):
        if (left := stand_in(name, value)) is not None:
            vars(case)[name] = left
    for cls, name, value in list(_class_data(type(case))):
        if (left := stand_in(name, value)) is not None:
            restore.callback(setattr, cls, name, value)
            setattr(cls, name, left)


class _Nowhere:
    def write(self, data: bytes) -> None:
        pass
