"""The observers that every front door gives its jobs."""

from functools import partial

from rankrun._driver.observing import JobView, Observer
from rankrun._observers.debugger.driver import DEBUGGER, Debugging
from rankrun._observers.diagnosis.driver import DIAGNOSIS
from rankrun._observers.insight.timing.driver import TIMING
from rankrun._observers.insight.training.driver import TRAINING
from rankrun._observers.inspect.driver import INSPECT
from rankrun._observers.meeting.driver import MEETINGS
from rankrun._observers.preemption.driver import PREEMPTION
from rankrun._observers.release import RELEASE


def _inject(job: JobView) -> None:
    from rankrun._observers.injection.driver import Injection

    Injection(job)


# It is declared here, so that other jobs do not even import its folder.
_INJECTION = Observer(
    _inject,
    "rankrun._observers.injection.messages",
    rank="rankrun._observers.injection.rank",
    option="inject",
)


def standard_observers(terminal: str | None = None) -> list[Observer]:
    """`terminal` is for a front door that has taken standard input away from it, as pytest's capture does."""
    debugger = DEBUGGER._replace(start=partial(Debugging, terminal=terminal))
    return [PREEMPTION, DIAGNOSIS, MEETINGS, INSPECT, RELEASE, TIMING, TRAINING, _INJECTION, debugger]
