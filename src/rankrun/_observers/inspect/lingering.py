"""Says once what keeps a job from ending when every rank's main thread has come to its end.

The job goes on, as under python: those threads and children may yet save or upload something. They may also
be doing all of the program's work. So the note comes only when, for a while, none of them has printed,
begun a collective or used the processor, and none is waiting for another rank.
"""

from rankrun._driver.observing import AttemptEnded, JobView
from rankrun._model import stack_groups
from rankrun._model.stacks import installed_part
from rankrun._observers import poll
from rankrun._wire.loop import Timer
from rankrun._wire.messages import GetStack, Stack
from rankrun._wire.rank_messages import AskLingering, Lingering

QUIET_TIME = 6.0
_TICK = 1.0
_WORKING = 0.03  # of a core; an idle gloo group takes a sixth of that
_MOST_PLACES = 4


class LingerWatcher:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._counters: dict[int, Lingering] = {}
        self._heard: set[int] = set()  # since the last tick
        self._quiet: tuple[float, dict[int, Lingering]] | None = None  # since when, and the counters then
        self._timer: Timer | None = None
        job.subscribe({Lingering: self.hear, AttemptEnded: self._forget})

    def hear(self, said: Lingering) -> None:
        self._counters[said.rank] = said
        self._heard.add(said.rank)
        self._timer = self._timer or self._job.loop.later(_TICK, self._tick)

    def _forget(self, _: AttemptEnded) -> None:
        if self._timer:
            self._timer.cancel()
        self._counters, self._heard, self._quiet, self._timer = {}, set(), None, None

    def _tick(self) -> None:
        job, now = self._job, self._job.clock.now()
        self._timer = job.loop.later(_TICK, self._tick)
        running = {rank for rank, state in job.ranks.items() if not state.finished}
        heard, self._heard = self._heard, set()
        if job.troubled or not running or not running <= self._counters.keys():
            return
        job.send(AskLingering())
        if not self._quiet or not running <= heard or any(self._has_worked(rank) for rank in running):
            self._quiet = now, dict(self._counters)
        elif now - self._quiet[0] >= QUIET_TIME:
            self._timer.cancel()
            poll.look(job, GetStack(force=False), self._note)

    def _has_worked(self, rank: int) -> bool:
        assert self._quiet
        before, after = self._quiet[1][rank], self._counters[rank]
        return before[:3] != after[:3] or after.processor - before.processor > _WORKING * QUIET_TIME

    def _note(self, seen: list[Stack]) -> None:
        job = self._job
        if job.troubled or not self._timer:
            return
        if not seen or not all(stack_groups.lingers(one) and not _communicates(one) for one in seen):
            self._quiet, self._timer = None, job.loop.later(_TICK, self._tick)
            return
        what = "function has returned" if job.program.kind == "entry" else "program has run to its end"
        lines = [f"the {what} on every rank, but the job cannot end yet."]
        for place in stack_groups.merge(seen)[:_MOST_PLACES]:
            clause, stacks = stack_groups.describe(place)
            lines += [stack_groups.heading(place.ranks, clause), *stacks.splitlines()]
        lines.append(
            "rankrun keeps waiting, as python does. "
            "If that work need not finish, stop it at the program's end or start it with daemon=True."
        )
        job.note("\n".join(lines))


def _communicates(stack: Stack) -> bool:
    frames = (frame for one in stack.companions or () for frame in one.frames[-1:])
    return any(installed_part(frame.file).startswith("torch/distributed/") for frame in frames)
