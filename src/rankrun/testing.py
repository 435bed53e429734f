"""Run a unittest test on several ranks, with or without pytest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

from rankrun._base.lazy import importing

__all__ = ["ranks"]

_Test = TypeVar("_Test", bound=Callable[..., Any])
__unittest = True  # hides this module's frames in unittest's tracebacks


def ranks(
    *counts: int,
    backend: str | None = "auto",
    timeout: float | None = None,
    gpus: int | None = None,
    reuse: bool | Literal["session"] = False,
    framework: str = "torch",
    inject: str | Sequence[str] = (),
    **unknown: Any,
) -> Callable[[_Test], _Test]:
    """Run the test method, or each one of a class, on so many ranks with the process group ready.

    `setUp` and `tearDown` run once, in the caller, and each rank gets a copy of `self`. With several
    counts the method runs once for each. `timeout` is 60 seconds by default. With `gpus` the test is
    skipped where there are fewer. With `reuse=True` the tests of a class share their ranks, and with
    `reuse="session"` all tests do that have the same count and keywords. `inject` makes a fault, such as
    "kill:rank=1,step=5". If that ends the method, it runs again on new ranks, with no fault.
    A bad argument fails the test when it runs, and leaves the rest of the module alone.
    """
    keywords: dict[str, Any] = {
        "backend": backend,
        "timeout": timeout,
        "gpus": gpus,
        "reuse": reuse,
        "framework": framework,
    }
    keywords["inject"] = inject
    if len(counts) == 1 and callable(bare := cast(Any, counts[0])):  # the parentheses were forgotten
        return cast(Any, _decorate(bare, (), keywords))  # type: ignore[no-any-return]
    return lambda test: _decorate(test, counts, {**keywords, **unknown})


def _decorate(test: _Test, counts: tuple[int, ...], keywords: dict[str, Any]) -> _Test:
    """Wraps a method, or each test of a class. The rest of rankrun loads only when one of them runs."""
    from rankrun._testing.unittest import bodies

    if isinstance(test, type):
        for name in dir(test):
            method = getattr(test, name) if name.startswith("test") else None
            if callable(method) and not bodies.is_wrapped(method):
                setattr(test, name, _decorate(method, counts, keywords))
        return cast(_Test, test)

    @functools.wraps(test)
    def on_ranks(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        with importing():
            from rankrun._testing.unittest import methods

        methods.run_decorated(on_ranks, args, kwargs, counts, keywords)

    bodies.attach(on_ranks, test)
    return cast(_Test, on_ranks)
