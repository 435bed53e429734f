"""Stands between a running program and the shelf: each preloaded import is checked before it is handed over.

A rank, a scout and a template that collects tests all run the program under this. They differ in what they
do about a preloaded import that is wrong, and about one that is missing.
"""

import _thread
import sys
from collections.abc import Collection, Sequence
from typing import Any

from rankrun._warm.circumstances import Circumstances
from rankrun._warm.memory import EARLY, LATE
from rankrun._warm.origins import LIBRARY, OWN, lineage, namespace, top
from rankrun._warm.recording import Recorder
from rankrun._warm.settings import Changes
from rankrun._warm.shims import built_in, import_hooks
from rankrun._warm.step import Step


class Verifier:
    """An ImportWatcher. Subclasses say what happens at each of the events at the end."""

    counts_libraries = False  # whether what a library does as it is imported here is the program's doing

    def __init__(self, recorder: Recorder, given: Collection[str], *, with_streams: bool = True) -> None:
        """`given` are the variables that rankrun has set for this rank."""
        self.shelf, self.origins, self.given = recorder.shelf, recorder.origins, given
        self.circumstances = Circumstances(self.origins, recorder.native_packages, with_streams=with_streams)
        self.confirmed: Collection[Step] = ()
        self._own_modules = ["__main__"]
        self.statement: tuple[str, Sequence[str]] = "", ()  # the program's latest
        self._shown: dict[str, object] = {}
        self._unasked: dict[str, Step] = {}  # the roots of steps that came out for another of their modules
        self._importing: set[int] = set()  # the threads that are inside a library's import

    def start(self, shown: Sequence[Step] = ()) -> None:
        """Begins to watch. These steps' modules are in sys.modules until the program imports a library."""
        for step in shown:
            self._shown |= step.modules
        sys.modules.update(self._shown)  # type: ignore[arg-type]
        self._watch()

    def asking(self, name: str, scope: dict[str, Any] | None, names: Sequence[str], level: int) -> object:
        if self._shown and not level and name in self._shown:
            self._hide()
        origin = self.origins.of_scope(scope) if scope and not level else None
        if origin == OWN or (origin == LIBRARY and self.counts_libraries and self._importing):
            self.statement = name, names
            return self.statement
        return None

    def answered(self, token: Any) -> None:
        self.circumstances.hold(*token)

    def loading(self, name: str) -> object:
        if self._shown and (top(name) in self._shown or self.origins.of(name) == LIBRARY):
            self._hide()
        if name in sys.modules:
            return None
        if top(name) in self.shelf.owners:
            built_in.acquire_import_lock()
            try:
                self._hand_over(name)
            finally:
                built_in.release_import_lock()
        self.shelf.restore_extension(name)
        if name in sys.modules or _thread.get_ident() in self._importing:
            return None
        origin = self.origins.of(name)
        if origin == OWN:
            self._own_modules.append(name)
            self.progress()
        if origin != LIBRARY:
            return None
        self.circumstances.notice()
        token = name, self.missing(name)
        self._importing.add(_thread.get_ident())
        return token

    def loaded(self, token: Any, error: BaseException | None) -> None:
        self._importing.discard(_thread.get_ident())
        if not self.counts_libraries:
            self.circumstances.excuse()
        if error is None:
            self.circumstances.hold(token[0], ())
        self.imported(token[0], token[1], error)

    def caller(self) -> tuple[str, bool]:
        """Returns the program's line, and whether a library is importing on its behalf."""
        return self.origins.caller(sys._getframe())

    def _hand_over(self, name: str) -> None:
        names = [each for each in lineage(name) if each not in sys.modules]
        owners = [self.shelf.owners[each] for each in names if each in self.shelf.owners]
        steps = self.shelf.with_needs(owners) + [self._unasked.pop(it) for it in names if it in self._unasked]
        if not steps:
            return
        asked = [step for step in steps if step.root in names]
        for step in asked:
            asked += (need for need in step.needs_whole if need not in asked)
        if self.counts_libraries or _thread.get_ident() not in self._importing:
            self.circumstances.notice()
        for step in steps:
            # Only a module that it has imported is wanted. The program may ask for the step later, or never.
            is_lending = step not in asked and step.reason in (EARLY, LATE) and step.root in step.modules
            if is_lending and step in self.shelf.steps:
                self.lending(step, name)
            if step not in self.shelf.steps:
                continue  # it has been dropped
            if self._admit(step):
                if is_lending:
                    self._unasked[step.root] = step
                    del sys.modules[step.root]
                self.circumstances.excuse(patches=False)
                self.brought_out(step)
        self.circumstances.excuse()
        self.circumstances.hold(name, ())
        self._watch()

    def _admit(self, step: Step) -> bool:
        if step in self.shelf.out:
            changes = self.circumstances.changes(step.change[1], lazily=True)
            if objection := step.objection(changes, self.given):
                self.wrong(step, objection, changes)
            sys.modules[step.root] = step.modules[step.root]
            return False
        changes = self.circumstances.changes(step.settings, lazily=self.caller()[1])
        objection = step.objection(changes, self.given) or step.conflict()
        # Where a scout has come without an effect, only someone else can have changed a file since.
        if not objection and step not in self.confirmed:
            objection = step.outdated()
        if not objection and self.circumstances.intercepts(step.found):
            objection = "adds an import hook"
        if objection:
            self.wrong(step, objection, changes)
        else:
            self.shelf.bring_out(step)
        return not objection

    def _hide(self) -> None:
        shown, self._shown = self._shown, {}
        for name, module in shown.items():
            if sys.modules.get(name, self) is module:
                del sys.modules[name]

    def _watch(self) -> None:
        waiting = [step for step in self.shelf.hidden if self.circumstances.deeply or step in self.confirmed]
        import_hooks.watch(self, statements=self.counts_libraries or bool(waiting))

    def own_files(self) -> list[str]:
        """Lists the program's files that have run so far."""
        files = (namespace(sys.modules.get(name)).get("__file__") for name in self._own_modules)
        return [file for file in files if isinstance(file, str)]

    def progress(self) -> None:
        """The program is about to load a module of its own."""

    def wrong(self, step: Step, objection: str, changes: Changes) -> None:
        """The step is not what the import would give here. If this returns, it must have dropped the step."""
        raise NotImplementedError

    def lending(self, step: Step, name: str) -> None:
        """The step is about to come out, effects and all, for one of its dependencies. This may drop it."""

    def brought_out(self, step: Step) -> None:
        """The step has been found right, and has had its effects."""

    def missing(self, name: str) -> object:
        """This process is about to import a library itself. `imported` gets what this returns."""

    def imported(self, name: str, token: Any, error: BaseException | None) -> None:
        """It has done so, or has failed to."""
