"""Waits for a rank to say something about its training, so that any other job pays nothing."""

import re
from typing import TYPE_CHECKING

from rankrun._driver.observing import AttemptEnded, JobView, Observer, Reviewer
from rankrun._driver.verdict import Ending
from rankrun._observers.insight.training.messages import Fingerprint, NonFinite, RepeatedOrder
from rankrun._wire.loop import Callback
from rankrun._wire.messages import Failed

if TYPE_CHECKING:
    from rankrun._observers.insight.training.origin import Origin
    from rankrun._observers.insight.training.replicas import Replicas

_ABOUT_NAN = r"(?i)(?<![a-z])(is)?(nan|inf)s?(?![a-z])|finit[ey]"


class Training:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._origin: Origin | None = None
        self._replicas: Replicas | None = None
        if job.decides:
            job.review(Reviewer(lambda one: self._origin.revise(one) if self._origin else one, self._prepare))
            job.subscribe(
                {
                    Fingerprint: lambda one: self._compare().hear(one),
                    RepeatedOrder: lambda one: self._compare().hear_order(one),
                    NonFinite: lambda one: self._trace().hear(one),
                    Failed: self._failed,
                    AttemptEnded: self._ended,
                }
            )

    def _failed(self, failed: Failed) -> None:
        """A value that has done no harm yet is worth asking for only if the error is about one."""
        last_lines = [line for line in failed.traceback.splitlines()[-4:] if not line.startswith("  File ")]
        if re.search(_ABOUT_NAN, "\n".join([failed.message, *last_lines])):
            self._trace().failed()

    def _prepare(self, _: Ending, done: Callback) -> None:
        if self._origin:
            self._origin.when_known(done)
        else:
            done()

    def _trace(self) -> "Origin":
        from rankrun._observers.insight.training.origin import Origin

        self._origin = self._origin or Origin(self._job)
        return self._origin

    def _compare(self) -> "Replicas":
        from rankrun._observers.insight.training.replicas import Replicas

        self._replicas = self._replicas or Replicas(self._job)
        return self._replicas

    def _ended(self, _: AttemptEnded) -> None:
        for part in (self._origin, self._replicas):
            if part:
                part.close()
        self._origin = self._replicas = None


TRAINING = Observer(
    Training, Fingerprint.__module__, rank="rankrun._observers.insight.training.rank", is_insight=True
)
