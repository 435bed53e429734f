"""The time by which a job's limits are kept."""

from collections.abc import Callable

from rankrun._wire.loop import Loop, Timer


class Clock:
    """A job's own seconds: the loop's, less those in which the user has suspended it or is in a debugger."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._origin = self._loop.now()
        self._paused_at = 0.0
        self._pauses = 0
        self._alarms: dict[Callable[[], object], tuple[float, Timer | None]] = {}

    @property
    def paused(self) -> bool:
        return bool(self._pauses)

    def now(self) -> float:
        return (self._paused_at if self._pauses else self._loop.now()) - self._origin

    def set_alarm(self, callback: Callable[[], object], when: float | None) -> None:
        """Replaces the callback's earlier alarm. None only cancels."""
        if timer := self._alarms.pop(callback, (0, None))[1]:
            timer.cancel()
        if when is None or when == float("inf"):
            return

        def ring() -> None:
            del self._alarms[callback]
            callback()

        self._alarms[callback] = when, None if self._pauses else self._loop.later(when - self.now(), ring)

    def pause(self) -> None:
        if not self._pauses:
            self._paused_at = self._loop.now()
        self._pauses += 1
        self._rearm()

    def resume(self) -> None:
        if self._pauses == 1:
            self._origin += self._loop.now() - self._paused_at
        self._pauses = max(0, self._pauses - 1)
        self._rearm()

    def clear(self) -> None:
        for callback in list(self._alarms):
            self.set_alarm(callback, None)

    def _rearm(self) -> None:
        for callback, (when, _) in list(self._alarms.items()):
            self.set_alarm(callback, when)
