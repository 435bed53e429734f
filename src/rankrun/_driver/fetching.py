"""The Runner of `rankrun fetch`: a job with no ranks, after which the outputs of earlier ones come back."""

import signal
from collections.abc import Callable

from rankrun._base.errors import UsageError
from rankrun._driver.context import JobContext
from rankrun._driver.errands import Errands
from rankrun._driver.evidence import Blame
from rankrun._driver.link import Link, deaf
from rankrun._driver.shipper import Shipper
from rankrun._driver.spec import Outcome
from rankrun._model.report import FORMAT, Cause, Report
from rankrun._transport.table import traits_of
from rankrun._wire.codec import Message


class FetchRunner:
    decides = troubled = True
    members = None

    def __init__(self, shipper: Shipper, context: JobContext, done: Callable[[Outcome], object]) -> None:
        self._shipper, self._context, self._done = shipper, context, done
        self._copies = context.spec.fetches
        self._awaited: list[Link] = []
        self._ended = False

    def start(self) -> None:
        context, options = self._context, self._context.options
        try:
            links = context.agents.reach(context.plan.via, [copy.way_back for copy in self._copies], options)
        except UsageError as error:
            return self._end("error", 125, [Cause([], self._copies[0].host, str(error), "", "start")])
        self._links, self._awaited = dict(zip(links, self._copies, strict=True)), list(links)
        context.clock.set_alarm(self._give_up, context.clock.now() + traits_of(context.plan).start_limit)
        for link in links:
            link.listener = self._heard
        self._heard(links[0], (), b"")

    def signal(self, number: int) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.interrupt(number)

    def interrupt(self, number: int, grace: float | None = None) -> None:
        self._shipper.give_up()
        self._end("interrupted", 128 + number, [])

    def kill(self) -> None:
        self.interrupt(signal.SIGINT)

    def expire(self) -> None: ...

    def freeze(self, frozen: bool) -> None: ...

    def report(self, message: Message) -> None: ...

    def conclude(self, status: str, blames: list[Blame]) -> None: ...

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        if self._awaited and all(one.up or one.lost for one in self._awaited):
            self._stop_waiting()
            errands = self._shipper.errands = Errands(self._context, self._copies[0].root)
            errands.visit(self._links, self._opened)

    def _opened(self, gone: list[str]) -> None:
        if len(gone) == len(self._copies):
            return self._end("failed", 1, [Cause([], "", why, "", "output") for why in gone])
        for why in gone:
            self._context.note(why)
        self._end("ok", 0, [])

    def _give_up(self) -> None:
        for link in [link for link in self._awaited if not link.up]:
            link.lose(f"it did not answer ({link.awaiting()}).")

    def _stop_waiting(self) -> None:
        self._context.clock.set_alarm(self._give_up, None)
        while self._awaited:
            self._awaited.pop().listener = deaf

    def _end(self, status: str, exit_code: int, causes: list[Cause]) -> None:
        if not self._ended:
            self._ended = True
            self._stop_waiting()
            self._done(Outcome(Report(FORMAT, status, exit_code, causes, [], []), "", b""))
