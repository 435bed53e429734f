"""Watches a rank's imports: undoes a wrong guess, remembers what it had to import, and tells the driver."""

import _thread
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankrun._rank.link import AgentLink
from rankrun._rank.loading import notice_loaded
from rankrun._rank.stack import module_of, outwards
from rankrun._warm import binaries, settings
from rankrun._warm.memory import EARLY, LATE, Lesson, Memory
from rankrun._warm.origins import lineage, packages_in, stamp_of, top
from rankrun._warm.recording import Recorder
from rankrun._warm.settings import Changes, Settings
from rankrun._warm.shelf import is_extension
from rankrun._warm.step import Step
from rankrun._warm.verifying import Verifier
from rankrun._wire.rank_messages import Imported

WORTH_SHARING = 0.04  # seconds of CPU time; a step costs the template about half of that
_REPORTED = ("torch._dynamo",)


class WrongPreload(BaseException):
    """A preloaded library is not what the program's import would give, and cannot be imported again."""


class Outlook(NamedTuple):
    """What a template knows of the job that its next ranks will run."""

    memory: Memory
    origin: Settings  # those of the scout's end, under which late imports are done
    end: str  # a clause that says what ended the scout
    was_impatient: bool  # it has ended for lack of time
    confirmed: list[Step]
    shown: list[Step]
    reasons: Mapping[str, str]  # for each module that it has had to leave out
    job: int
    captures: bool  # as in a PreloadPlan


class _Import(NamedTuple):
    """One that a rank does itself, and the state before it."""

    lesson: Lesson
    settings: Settings
    modules: int  # how many were loaded
    libraries: set[str] | None  # the native ones, unless the rank has the package already
    started: float


class RankWatch(Verifier):
    def __init__(self, recorder: Recorder, outlook: Outlook, link: AgentLink) -> None:
        super().__init__(recorder, link.variables, with_streams=not outlook.captures)
        self._outlook, self._link, self._memory = outlook, link, outlook.memory
        self._expected, self.confirmed = outlook.origin, outlook.confirmed
        # A scout has looked that deep for the confirmed steps, and a library's own parts expect its changes.
        self.circumstances.deeply = any(not (it in self.confirmed or it.lazily) for it in self.shelf.hidden)
        self._order = 0.0  # of the latest lesson that it has used or taught
        self._has_used_lessons = False
        self._found: list[str] = []
        self._small: list[Lesson] = []  # imports that are worth learning only along with a later one
        self._untried: dict[str, tuple[str, str]] = {}  # a root and why, if no template has tried it twice
        self._dropped: dict[str, str] = {}  # why, for each module of a wrong guess
        self._left: set[str] = set()  # the packages that no later run will have either
        for step in self.shelf.out:
            self._note_found(step)
        self._tell()
        self.start(outlook.shown)

    def wrong(self, step: Step, objection: str, changes: Changes) -> None:
        why = f"the program {objection} before {self.caller()[0] or 'that'}"
        if self._link.in_rank:
            self._memory.learn(Lesson(step.root, LATE, why=why, stamp=stamp_of(self.own_files())))
        is_native = any(step.may_read_natively(name) for name in changes.variables if name not in self.given)
        if is_native or not step.can_be_redone or step in self.shelf.out:
            raise _refusal(step.root, why)
        self._drop(step, why)

    def lending(self, step: Step, name: str) -> None:
        """Drops a guess, which could no longer be undone. The next run will have the order right."""
        # A library loads its own parts in ever new orders, and to drop them would cost it the whole gain.
        is_inside = step.lazily and top(name) == top(step.root) and self.caller()[1]
        if step.reason == LATE and not is_inside:
            self._drop(step, f"{self.caller()[0] or 'the program'} asks for {name} first", is_lasting=False)

    def _drop(self, step: Step, why: str, *, is_lasting: bool = True) -> None:
        known = dict(self.shelf.owners)
        self.shelf.drop(step)
        dropped = known.keys() - self.shelf.owners.keys()
        self._dropped |= dict.fromkeys(dropped, why if is_lasting else "")
        self._untried |= {name: (known[name].root, why) for name in dropped if known[name].is_trusted}

    def brought_out(self, step: Step) -> None:
        notice_loaded()
        self._expect(*step.change)
        self._note_found(step)
        if step.reason == LATE and (lesson := self._memory.lesson(step.root)):
            self._order, self._has_used_lessons = max(self._order, lesson.order), True
            if lesson.missed:
                self._memory.learn(lesson._replace(missed=[]))
        if step.job == self._outlook.job and (why := self._outlook.reasons.get(step.root)):
            # A branch has imported it just now, for this rank alone.
            self._tell(step.root, step.seconds, f"{self.caller()[0] or 'the program'} imports it, and {why}")
        # One message serves all the imports at the top of a program.
        if step.seconds > 10 * WORTH_SHARING or all(it in self.shelf.out for it in self._outlook.confirmed):
            self._tell()

    def missing(self, name: str) -> object:
        where, lazily = self.caller()
        changes = self.circumstances.changes(self._expected, lazily=lazily)
        changes = changes._replace(variables=[it for it in changes.variables if it not in self.given])
        lesson = Lesson(name, LATE, changes=changes, where=where or "the program", lazily=lazily)
        is_new = self.shelf.owners.get(top(name)) not in self.shelf.out
        libraries = binaries.loaded() if is_new else None
        return _Import(lesson, settings.current(), len(sys.modules), libraries, time.thread_time())

    def imported(self, name: str, token: _Import, error: BaseException | None) -> None:
        seconds = time.thread_time() - token.started
        if name in self._untried and isinstance(error, Exception):
            root, why = self._untried[name]
            self._memory.learn(Lesson(root, LATE, why=why, stamp=stamp_of(self.own_files())))
            raise _refusal(root, why) from error
        self._expect(token.settings, settings.current())
        if error is not None or not self._link.in_rank:
            return
        if _thread.get_ident() != self._link.main_thread and not _is_pythons_thread():
            return  # the program did not ask for it, as when NCCL's watchdog prints a stack
        self._order += 1e-3 if self._has_used_lessons else 1  # a newcomer goes before the next known one
        lesson = token.lesson._replace(order=self._order)
        newest = list(sys.modules)[token.modules :]
        modules = {each: sys.modules.get(each) for each in newest if each not in self.shelf.owners}
        late = f"{lesson.where} imports it after {self._outlook.end}"
        is_native = _is_native(token, modules)
        if seconds < WORTH_SHARING:
            # A later library may import it too, and must not then be taken for its owner.
            self._small += [lesson] * (not is_native)
        elif (why := self._why_left(lesson, modules)) or is_native:
            self._left |= {each for each in modules if "." not in each} - sys.stdlib_module_names
            if not why and self._await(name):
                return self._tell(name, seconds, f"{late}. The next run will wait for it", passing=True)
            why = why or f"{late}, and its native code cannot be loaded on a guess. Import it before that"
            self._tell(name, seconds, why)
        else:
            self._teach(lesson)
            self._tell(name, seconds, f"{late}. The next run will share it", passing=True)

    def _why_left(self, new: Lesson, modules: dict[str, Any]) -> str:
        """Gives what is known against sharing an import that has made these modules."""
        reasons, old = {**self._outlook.reasons, **self._dropped}, self._memory.lesson(new.module)
        why = next((reasons[each] for each in reversed(lineage(new.module)) if each in reasons), "")
        if not why and old and old.why:
            why = old.why if old.stamp == stamp_of(self.own_files()) or old.changes == new.changes else ""
        if not why and self._left and (used := self._left & packages_in(modules.values())):
            why = f"it needs {min(used)}, which the rank has imported itself"
        return f"{new.where} imports it, and {why}" if why and new.where not in why else why

    def _await(self, module: str) -> bool:
        """Tells the next scout of a module. Returns whether that helps, since none goes past an effect."""
        if (lesson := self._memory.lesson(module)) and lesson.kind == EARLY:
            return False
        self._memory.learn(Lesson(module, EARLY))
        return self._outlook.was_impatient

    def _teach(self, new: Lesson) -> None:
        for each in self._small:
            is_likely = not each.lazily or each.module in self._dropped
            if is_likely and not ((old := self._memory.lesson(each.module)) and old.why):
                self._memory.learn(each)
        self._small.clear()
        old = self._memory.lesson(new.module)
        self._memory.learn(new._replace(in_branch=bool(old and old.in_branch)))

    def _expect(self, before: Settings, after: Settings) -> None:
        """Takes the variables that a library has set for part of the origin, as the template will."""
        news = dict(after.variables.items() - before.variables.items())
        self._expected = self._expected.with_variables(news)

    def _note_found(self, step: Step) -> None:
        self._found += (name for name in (*step.found, *_REPORTED) if name in step.modules)

    def _tell(self, module: str = "", seconds: float = 0.0, why: str = "", *, passing: bool = False) -> None:
        found, self._found = self._found, []
        if found or module:
            self._link.send(Imported(self._link.rank, found, module, round(seconds, 2), why, passing))


def _is_pythons_thread() -> bool:
    return any(module_of(frame) == "threading" for frame in outwards(sys._getframe()))


def _is_native(done: _Import, modules: dict[str, Any]) -> bool:
    """Whether a template would refuse the import as a guess, for the native code that it has loaded."""
    if done.libraries is not None:
        return bool(binaries.loaded_since(done.libraries))
    extensions = {top(name) for name, module in modules.items() if is_extension(module)}
    return not done.lesson.is_trusted and bool(extensions - sys.stdlib_module_names)


def _refusal(module: str, why: str) -> WrongPreload:
    return WrongPreload(
        f"rankrun imported {module} ahead, but in this run {why}, and that import cannot be redone. "
        "Run the job again: rankrun has noted this, and will leave the import to the ranks."
    )
