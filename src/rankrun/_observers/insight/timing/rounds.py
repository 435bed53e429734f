"""Asks all ranks of one attempt for their profiles, again and again, and reports what those show."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from statistics import median

from rankrun._driver.observing import JobView
from rankrun._model.report import Finding
from rankrun._model.timeline import Progressed, RankProgress
from rankrun._observers.insight.timing import wording
from rankrun._observers.insight.timing.course import Course
from rankrun._observers.insight.timing.growth import Floor, Growth
from rankrun._observers.insight.timing.messages import (
    LOADING,
    WAITING,
    AskLoaderLine,
    AskProfile,
    LoaderLine,
    Profile,
    pause_for,
)
from rankrun._observers.insight.timing.starvation import StarvationSearch
from rankrun._observers.insight.timing.stragglers import Straggler, StragglerSearch
from rankrun._observers.insight.timing.tally import Tally
from rankrun._observers.poll import Poll
from rankrun._wire.loop import Timer

_FIRST_STRETCHES, _LATER_PAUSE = 10, 2.0  # between two rounds
_IDLE_RANKS_IN_A_SECOND, _LONGEST_IDLE_PAUSE = 4, 20.0
_ANSWER_TIME = 3.0
_SMOOTHING = 40  # samples that the earlier rounds count as
_LEAST_BEATS = 2  # in a stretch
_LONGEST_STRETCH = 600.0
_CLOSE_LOOKS, _CLOSE_SHARE = 15, 0.05  # the most rounds in a row with more samples, and in the long run


class Rounds:
    def __init__(self, job: JobView, course: Course) -> None:
        self._job, self._course = job, course
        self._stretch: defaultdict[int, Tally] = defaultdict(Tally)
        self._stretches = 0
        self._close_looks: float = _CLOSE_LOOKS
        self._stragglers, self._starvation = StragglerSearch(), StarvationSearch()
        self._floors: defaultdict[tuple[str, int], Floor] = defaultdict(Floor)
        self._growing: defaultdict[str, dict[int, Growth]] = defaultdict(dict)
        self._grown: defaultdict[str, dict[int, Growth]] = defaultdict(dict)  # in this round
        self._progress: dict[int, RankProgress] = {}
        self._keys: dict[int, Hashable] = {}  # of the finding that names each straggler
        self._firsts: dict[Hashable, Straggler] = {}
        self._loader_lines: dict[int, str | None] = {}  # None while the answer is awaited
        self._held: dict[Hashable, tuple[int, str, Callable[[str], Finding]]] = {}  # for such an answer
        self._unsubscribe = job.subscribe({Profile: self._hear, LoaderLine: self._located})
        self._timer: Timer | None = None
        self._ask()

    def close(self) -> None:
        self._unsubscribe()
        self._poll.cancel()
        if self._timer:
            self._timer.cancel()
        self._course.end_period()
        for key, (_, where, word) in self._held.items():
            self._job.find(key, word(where), quietly=True)

    def _ask(self) -> None:
        closely = self._close_looks >= 1 and bool(self._stragglers.doubted() - self._keys.keys())
        self._close_looks = min(self._close_looks + _CLOSE_SHARE - closely, _CLOSE_LOOKS)
        self._poll = Poll(self._job, AskProfile(closely), Profile, _ANSWER_TIME, self._answered, _is_at_work)

    def _hear(self, profile: Profile) -> None:
        """Does all that it can for each answer as that comes, or thousands would hold the loop up at once."""
        self._course.add(profile)
        if profile.is_last:
            return
        self._progress[profile.rank] = self._progress_in(profile)
        for kind, amount in (("memory", profile.memory), ("GPU memory", profile.gpu_memory)):
            if amount and (growth := self._floors[kind, profile.rank].hear(profile.step, amount)):
                self._grown[kind][profile.rank] = growth
        if 0 < profile.step <= profile.beats:  # much of it is the program's start
            self._stretch.pop(profile.rank, None)
        elif profile.cpu is not None:  # the first does not say how long it was kept from a core
            self._stretch[profile.rank].add(profile)

    def _answered(self, at_work: dict[int, bool]) -> None:
        self._course.end_round()
        self._job.report(Progressed(dict(self._progress)))
        if self._job.troubled or self._job.clock.paused:
            self._stretch.clear()
        else:
            self._look_at_memory()
            self._look_at_time()
        count = len(self._job.ranks)
        pause = (
            pause_for(count) if self._stretches < _FIRST_STRETCHES else max(pause_for(count), _LATER_PAUSE)
        )
        if at_work and not any(at_work.values()):
            pause = max(pause, min(count / _IDLE_RANKS_IN_A_SECOND, _LONGEST_IDLE_PAUSE))
        self._timer = self._job.loop.later(pause, self._ask)

    def _progress_in(self, profile: Profile) -> RankProgress:
        earlier = self._progress.get(profile.rank)
        seconds = sum(one.seconds for one in profile.places)
        waiting = sum(one.seconds / seconds for one in profile.places if one.doing == WAITING and seconds)
        if earlier and earlier.waiting is not None:  # one round's few samples would make it jump about
            waiting += (earlier.waiting - waiting) * _SMOOTHING / (_SMOOTHING + profile.samples)
        return RankProgress(
            profile.step or (earlier and earlier.step) or None,
            profile.step_seconds or (earlier and earlier.step_seconds) or None,
            waiting if seconds else None,
            next((one.where for one in profile.places if one.where), ""),
        )

    def _look_at_memory(self) -> None:
        while self._grown:
            kind, found = self._grown.popitem()
            self._growing[kind] |= found
            self._job.find(("memory_growth", kind), wording.of_growth(self._growing[kind], kind))

    def _look_at_time(self) -> None:
        stretch = self._stretch
        if not stretch or median(one.beats for one in stretch.values()) < _LEAST_BEATS:
            if any(one.seconds > _LONGEST_STRETCH for one in stretch.values()):
                stretch.clear()
            return
        self._stretch, self._stretches = defaultdict(Tally), self._stretches + 1
        for found in self._stragglers.hear(stretch):
            hosts = {rank: state.host for rank, state in self._job.ranks.items()}
            key = next(filter(None, map(self._keys.get, found.ranks)), ("straggler", found.ranks[0]))
            self._keys |= dict.fromkeys(found.ranks, key)
            first = self._firsts.setdefault(key, found)  # it had the closest look
            if first.where:
                found = found._replace(where=first.where, doing=first.doing, inside=first.inside)
            loader = found.ranks[0] if found.doing == LOADING else None
            self._find(key, loader, found.where, partial(wording.of_straggler, found, hosts))
        if starved := self._starvation.hear(stretch):
            self._find(
                "input_bound", starved.ranks[0], starved.where, partial(wording.of_starvation, starved)
            )

    def _find(self, key: Hashable, loader: int | None, where: str, word: Callable[[str], Finding]) -> None:
        """Reports it, but where the rank `loader` waits for workers, only once their own line is known."""
        if loader is None:
            return self._job.find(key, word(where))
        if loader not in self._loader_lines:
            self._loader_lines[loader] = None
            self._job.send(AskLoaderLine(loader))
        if (line := self._loader_lines[loader]) is None:
            self._held[key] = loader, where, word
        else:
            self._job.find(key, word(line or where))

    def _located(self, answer: LoaderLine) -> None:
        self._loader_lines[answer.rank] = answer.where
        held, self._held = self._held, {}
        for key, waiting in held.items():
            self._find(key, *waiting)


def _is_at_work(profile: Profile) -> bool:
    return bool(profile.beats or profile.step)
