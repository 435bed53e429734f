"""The Launcher, which runs functions and scripts on ranks."""

import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rankrun._base.errors import UsageError, working_folder
from rankrun._driver.session import Session
from rankrun._driver.spec import JobSpec, Outcome
from rankrun._launcher.keywords import takes_options
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._model.program import Program
from rankrun._model.report import JobFailed, Report
from rankrun._plan import warmth
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun._transport.table import is_all_local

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
        self._session: Session | None = None
        self._entered = 0
        self._plan()

    def __enter__(self) -> "Launcher":
        self._session = self._session or Session()
        self._entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._entered -= 1
        if self._session and not self._entered:
            session, self._session = self._session, None
            session.close()

    def run(self, fn: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> list[_R]:
        """Call `fn(*args, **kwargs)` on every rank, and return the values in rank order.

        Raises JobFailed. Where each node starts its own launcher, the other nodes' values are None.
        """
        from rankrun._launcher import packing

        if not callable(fn):
            raise TypeError(f"run takes a function, not {type(fn).__name__}. For a script use run_script.")
        results: dict[int, bytes] = {}

        def call(session: Session, plan: Plan) -> Outcome:
            from rankrun._observers.standard import standard_observers

            payload, warm = packing.pack(fn, args, kwargs, self._options, self._backend)
            program = Program.entry("rankrun._rank.function:call")
            work = JobSpec(
                program,
                warm,
                standard_observers(),
                keep=bool(self._session),
                tell=(self._backend, payload),
                must_return=True,
            )
            del payload
            job = session.start(work, self._options, plan)
            while event := job.next():
                results[event[0].rank] = event[1]
            return job.wait()

        return [packing.take_result(results, rank.rank) for rank in self._conduct(call).ranks]

    def run_script(self, script: _Path, /, *args: _Path) -> Report:
        """Run a Python script with these arguments on every rank. Raises JobFailed."""
        for word in (script, *args):
            if not isinstance(word, str | os.PathLike) or "\0" in os.fsdecode(word):
                raise TypeError(f"a script and its arguments must be strings or paths, not {word!r}.")
        program = Program("script", os.fsdecode(script), [os.fsdecode(word) for word in args])

        def call(session: Session, plan: Plan) -> Outcome:
            from rankrun._observers.standard import standard_observers

            warmth.check_program(program, self._options, os.getcwd())
            warm, _ = warmth.for_program(program, self._options, os.getcwd())
            work = JobSpec(
                program, warm, standard_observers(), keep=bool(self._session), stdin=is_all_local(plan)
            )
            return session.start(work, self._options, plan).wait()

        return self._conduct(call)

    def _plan(self) -> Plan:
        options = self._options
        return make_plan(
            options, os.environ, stay_local=options.n is not None and options.nproc_per_node is None
        )

    def _conduct(self, call: Callable[[Session, Plan], Outcome]) -> Report:
        working_folder()
        plan, session = self._plan(), self._session or Session()

        def run_job() -> Outcome:
            session.hurry(self._options, plan)
            return call(session, plan)

        try:
            return _good(session.in_turn(run_job))
        finally:
            if session is not self._session:
                session.close()


def _good(outcome: Outcome) -> Report:
    if outcome.report.status == "ok":
        return outcome.report
    from rankrun._launcher import packing

    raise JobFailed(outcome.report, outcome.text) from packing.rebuilt(outcome.exception)
