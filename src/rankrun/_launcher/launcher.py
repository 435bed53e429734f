"""The Launcher, which runs functions and scripts on ranks."""

import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rankrun._base.errors import UsageError
from rankrun._driver.api import RankPool
from rankrun._launcher.calls import Dispatcher, plan_for, report_of
from rankrun._launcher.keywords import takes_options
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._model.report import Report
from rankrun._plan.options import checked

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Path = str | os.PathLike[str]


class Launcher:
    """Runs a function or a script on N ranks. Each call gets fresh ranks.

    The keywords are the command line's options. `backend` is "auto" (nccl with GPUs, else gloo, else no
    group where torch is absent), a backend's name, or None to leave the process group to the function.
    `timeout` is for each call. Inside `with`, the imports stay warm from one call to the next.
    """

    @takes_options
    def __init__(self, n: int | None = None, *, backend: str | None = "auto", **options: Any) -> None:
        self._options = checked(Options(n, **options))
        if backend is not None and not isinstance(backend, str):
            raise UsageError(f'backend must be "auto", a name such as "gloo", or None, not {backend!r}.')
        self._backend = backend
        self._pool: RankPool | None = None
        self._entered = 0
        plan_for(self._options)  # so that what cannot work is refused here, and not at the first call

    def __enter__(self) -> "Launcher":
        self._pool = self._pool or RankPool()
        self._entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._entered -= 1
        if self._pool and not self._entered:
            pool, self._pool = self._pool, None
            pool.close()

    def run(self, fn: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> list[_R]:
        """Call `fn(*args, **kwargs)` on every rank, and return the values in rank order.

        Raises JobFailed. Where each node starts its own launcher, the other nodes' values are None.
        """
        if not callable(fn):
            raise TypeError(f"run takes a function, not {type(fn).__name__}. For a script use run_script.")
        outcome, values = self._in_turn(lambda it: it.run_function(self._backend, fn, args, kwargs))
        report_of(outcome)
        return values

    def run_script(self, script: _Path, /, *args: _Path) -> Report:
        """Run a Python script with these arguments on every rank. Raises JobFailed."""
        for word in (script, *args):
            if not isinstance(word, str | os.PathLike) or "\0" in os.fsdecode(word):
                raise TypeError(f"a script and its arguments must be strings or paths, not {word!r}.")
        program = Program("script", os.fsdecode(script), [os.fsdecode(word) for word in args])
        return report_of(self._in_turn(lambda it: it.run_script(program)))

    def _in_turn(self, call: Callable[[Dispatcher], _R]) -> _R:
        pool = self._pool or RankPool()
        try:
            with pool.turn:
                return call(Dispatcher(pool, self._options, keep_template=pool is self._pool))
        finally:
            if pool is not self._pool:  # outside `with`, or another thread has left that meanwhile
                pool.close()
