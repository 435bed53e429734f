"""Stand-ins for the driver's loop and runner, so that its parts run with no process, on a test's clock."""

from types import SimpleNamespace

from rankrun._driver.clock import Clock
from rankrun._driver.evidence import RankState
from rankrun._driver.observing import JobFacts, JobView, Subscriptions
from rankrun._model.options import Options
from rankrun._model.plan import numbered
from rankrun._model.program import Program
from rankrun._model.ranks import rank_specs_of
from rankrun._wire.loop import Timer


class StillLoop:
    """Has the Loop's timers, but its time moves only in `advance`."""

    def __init__(self):
        self._now, self._timers = 0.0, []

    def now(self):
        return self._now

    def later(self, seconds, callback):
        self._timers.append(Timer(self._now + seconds, callback))
        return self._timers[-1]

    def advance(self, seconds):
        end = self._now + seconds
        while self._timers and min(self._timers).when <= end:
            self._ring(min(self._timers))
        self._now = end

    def step(self):
        """Rings the timers that are set now, however far off, and none that those set."""
        for timer in sorted(self._timers):
            self._ring(timer)

    def _ring(self, timer):
        self._timers.remove(timer)
        if timer.callback:
            self._now = max(self._now, timer.when)
            timer.callback()


class WatchedJob:
    """A real JobView of running ranks. It stands in for the Runner, and writes down what is asked of that."""

    def __init__(self, size, *, decides=True, **options):
        self.decides, self.troubled = decides, False
        self.sent, self.reported, self.notes, self.interrupts, self.concluded = [], [], [], [], None
        self.ranks = {spec.rank: RankState(spec) for spec in rank_specs_of(numbered([("here", size, ())]))}
        for rank, state in self.ranks.items():
            state.pid = 1000 + rank
        self.members = SimpleNamespace(ranks=self.ranks, send=self.sent.append, nodes=[])
        self.loop, self.observers = StillLoop(), Subscriptions()
        facts = JobFacts("id", Program("code", "0", []), Options(**options), None)
        console = SimpleNamespace(note=self.notes.append)
        self.view = JobView(
            facts, self.observers, self, loop=self.loop, clock=Clock(self.loop), console=console, disk=None
        )

    def hear(self, *messages):
        for message in messages:
            self.observers.publish(message)

    def report(self, message):
        self.reported.append(message)
        if self.decides:
            self.hear(message)

    def interrupt(self, number, grace):
        self.interrupts.append((number, grace))

    def conclude(self, status, blames):
        self.concluded = status, [blame.cause.ranks for blame in blames]
