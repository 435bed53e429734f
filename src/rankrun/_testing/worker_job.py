"""Starts a job whose ranks run tests, gives them orders, and gathers what comes of each.

This is the caller's I/O: the job, its output, its GPUs and the clock. `tracker` makes the decisions.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from rankrun._driver.api import JobSpec, Outcome, OutputSink, RankCommand, RankPool
from rankrun._environ.gpus import showing
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._model.ranks import RankSpec
from rankrun._model.stacks import before_crash
from rankrun._observers.standard import standard_observers
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun._testing.gpus import choose_gpus
from rankrun._testing.protocol import CheckGroup, Order, RunTest
from rankrun._testing.results import OrderResult
from rankrun._testing.settings import RanksSettings
from rankrun._testing.tracker import START_TIME, IsExpected, OrderTracker
from rankrun._transport.table import is_all_local

_GRACE = 2.0  # for the teardown of a rank that is stopped
_CHECK_TIME = 5.0
_DEFAULTS = {"OMP_NUM_THREADS": "1"}  # for a lone rank too, which would otherwise need a template of its own


class WorkerSpec(NamedTuple):
    """What a front end's ranks run, and where. A test's RanksSettings add how many, and on which GPUs."""

    program: Program
    preload: PreloadPlan | None
    options: Options
    env: Mapping[str, str]
    cwd: str
    capture: bool
    terminal: str | None = None  # for the debugger, if standard input is no longer that


class WorkerJob:
    """One job of workers. It is alive until an order is the last, or ends badly."""

    def __init__(
        self,
        ranks: RankPool,
        settings: RanksSettings,
        spec: WorkerSpec,
        free_gpus: Callable[[], object],
        *,
        is_restart: bool = False,
    ) -> None:
        """Starts the job. Raises TooFewGpus or UsageError. `free_gpus` must end this process's other jobs."""
        options = _options(settings, spec)
        plan = make_plan(options, spec.env, stay_local=True)
        env = {**spec.env, **(options.env or {})}
        self._size, self._output = settings.n, _CapturedOutput(spec.capture)
        with ExitStack() as held:
            gpus = choose_gpus(settings, env, is_all_local(plan), free_gpus, held)
            shown = {} if gpus is None else showing(gpus, env)
            shown |= {"TORCHELASTIC_RESTART_COUNT": "1"} if is_restart else {}

            def add_variables(_: RankSpec, usual: RankCommand) -> RankCommand:
                return usual._replace(variables=usual.variables | shown)

            job = JobSpec(
                spec.program,
                options,
                plan,
                spec.preload,
                standard_observers(spec.terminal),
                output=self._output,
                adapt=add_variables,
                must_return=True,
                keep_template=True,
                keep_logs=False,
                environ=spec.env,
                cwd=spec.cwd,
                is_test=True,
            )
            # A template that has collected and one that has not would push each other out.
            self._job = ranks.start(job, key=not (spec.preload and spec.preload.collect))
            self._held = held.pop_all()
        self.alive = True
        self._begun = False

    def run(
        self, order: Order, limit: float, payload: bytes = b"", is_expected: IsExpected | None = None
    ) -> OrderResult:
        """Gives the ranks an order, and waits for its end. Whatever this raises, it stops them first."""
        loads = isinstance(order, RunTest) and order.loads
        result = OrderResult(self._size, limit, begun=self._begun and not loads)
        self._begun, started = True, time.monotonic()
        debug = isinstance(order, RunTest) and order.debug
        try:
            tracker = OrderTracker(self._job, result, started, is_expected=is_expected, debug=debug)
            self._job.tell(order, payload)
            while not tracker.is_over and (event := self._job.next()):
                tracker.hear(event, time.monotonic())
            if result.all_done and (isinstance(order, CheckGroup) or not order.last):
                self._job.limit(None)
                # Output that the agents have read can lag only behind other output.
                if not self._output.is_silent or any(it.has_unread_output for it in result.done.values()):
                    self._job.sync()
            else:
                result.report = (outcome := self._wait()).report
                result.accident = tracker.accident(outcome)
        except BaseException:
            self.stop()
            raise
        result.seconds = time.monotonic() - started - result.start_up
        result.output = self._output.take(result.accident)
        result.not_preloaded = self._job.not_preloaded
        return result

    def in_step(self, after: OrderResult) -> bool:
        """Tells whether the ranks are fit for another test."""
        counts = {done.operations for done in after.done.values()}
        if not self.alive or not after.steps.harmless or None in counts:
            return False
        if len(counts) == 1:
            return True
        # Sends and receives count too, so the ranks may rightly differ.
        check = self.run(CheckGroup(), _CHECK_TIME)
        return self.alive and all(done.in_step for done in check.done.values())

    def is_waiting(self) -> bool:
        """Tells whether the ranks are still there. Something may have killed one between two tests."""
        if self.alive and self._job.ended:
            self._wait()
        return self.alive

    def stop(self) -> None:
        if self.alive:
            self._job.stop()
            self._wait()

    def _wait(self) -> Outcome:
        self.alive = False
        with self._held:
            return self._job.wait()


class _CapturedOutput(OutputSink):
    """Holds what the ranks print until the order is over."""

    def __init__(self, captures: bool) -> None:
        self.captures = captures
        self._chunks: list[tuple[int, int, bytes]] = []

    @property
    def is_silent(self) -> bool:
        return self.captures and not self._chunks

    def write(self, rank: int, stream: int, data: bytes) -> None:
        if self.captures:
            self._chunks.append((rank, stream, data))

    def take(self, accident: Outcome | None) -> dict[tuple[int, int], str]:
        """Returns the text so far, by rank and stream, without the stack dumps that the accident shows."""
        count = len(self._chunks)  # the driver's thread may be adding more
        streams: dict[tuple[int, int], bytearray] = {}
        for rank, stream, data in self._chunks[:count]:
            streams.setdefault((rank, stream), bytearray()).extend(data)
        del self._chunks[:count]
        texts = {key: streams[key].decode(errors="replace") for key in sorted(streams)}
        for cause in accident.report.causes if accident else ():
            if cause.kind == "signal" and cause.traceback:
                texts |= {(rank, 2): before_crash(texts.get((rank, 2), "")) for rank in cause.ranks}
        return {key: text for key, text in texts.items() if text}


def _options(settings: RanksSettings, spec: WorkerSpec) -> Options:
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in spec.env}
    return checked(
        spec.options._replace(
            n=settings.n,
            framework=settings.framework,
            inject=settings.inject,
            timeout=START_TIME,
            grace=spec.options.grace or _GRACE,
            leftovers="kill",
            env={**defaults, **(spec.options.env or {})},
        )
    )
