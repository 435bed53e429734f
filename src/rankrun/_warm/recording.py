"""Does one import in a template, and records as a Step what it depends on and what it does."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

from rankrun._environ.job_variables import NEW_FOR_EACH_JOB
from rankrun._warm import binaries, effects, generators, safety, settings
from rankrun._warm.origins import (
    LIBRARY,
    OWN,
    Origins,
    is_module,
    lineage,
    location,
    module_of,
    namespace,
    top,
)
from rankrun._warm.patches import Edit, LoadedModules, Snapshot
from rankrun._warm.shelf import Shelf, is_extension
from rankrun._warm.shims import arrow, frame_modules, import_hooks, import_spies, registrations
from rankrun._warm.shims.device_count import DeviceCounter
from rankrun._warm.step import Step, searchers, searches_for, state_of
from rankrun._warm.taint import ImportGraph

_HANDLERS = "a logger's handlers"
_EFFECTS = {
    "socket.connect",
    "socket.bind",
    "subprocess.Popen",
    "os.system",
    "os.mkdir",
    "os.remove",
    "os.rename",
}
_NOT_SETTINGS = r"^/(proc|sys|dev)/|/(site|dist)-packages/"


class _Abort(BaseException):
    """Ends an import at something that must not happen here, such as a module of the program's own."""


class Recorder:
    """Imports for one template. Its steps go on the shelf, and are out until the caller puts them away."""

    def __init__(self, shelf: Shelf, origins: Origins) -> None:
        self.shelf, self.origins = shelf, origins
        self.loaded = LoadedModules()
        self.native_packages: set[str] = set()

    def record(
        self,
        modules: Sequence[str],
        names: Sequence[str],
        of_a_rank: Collection[str],
        *,
        for_one_rank: bool = False,
        any_code: bool = False,
    ) -> tuple[Step, ImportGraph]:
        """Imports the modules, and `names` from the last, under the settings of the moment.

        `of_a_rank` are the variables that the ranks do not share, unless this template is
        `for_one_rank`. `any_code` lets the program's own run too.
        """
        recording = _Recording(self, modules[0], of_a_rank, for_one_rank, any_code)
        with recording.all_around():
            try:
                for module in modules:
                    __import__(module, fromlist=names if module == modules[-1] else ())
                recording.is_complete = True
            except _Abort:
                pass
            except BaseException as error:
                # The program may well expect that. If it does not, it meets the same error itself.
                if not (isinstance(error, ModuleNotFoundError) and error.name in lineage(module)):
                    recording.graph.blame(module, f"raises {type(error).__name__}")
        self.shelf.add(recording.step)
        return recording.step, recording.graph


class _Recording:
    """Watches one import. It is the ImportWatcher, and for a while a finder that only listens."""

    def __init__(
        self, recorder: Recorder, root: str, of_a_rank: Collection[str], for_one_rank: bool, any_code: bool
    ) -> None:
        self.step, self.graph = Step(root, settings.current()), ImportGraph()
        self._recorder, self._shelf = recorder, recorder.shelf
        self._of_a_rank, self._for_one_rank, self._any_code = of_a_rank, for_one_rank, any_code
        self.is_complete = False
        self._began = time.time()
        self._stack = [root]  # the modules that are being loaded
        self._statements: set[tuple[str, str, tuple[str, ...], int, Any]] = set()
        self._untouched: dict[str, dict[str, Any]] = defaultdict(dict)  # the modules before it, by package
        self._loads: set[str] = set()
        self._paths: set[str] = set()
        self._brought_out: list[Step] = []
        self._generators = generators.GeneratorWatch()
        self._open_files = safety.open_files()
        self._gauge = safety.gauge()
        self._lists = Snapshot()  # of the standard library's tables
        self._folders: dict[str, str] = {}  # temporary ones, and who made each
        self._suspects: list[str] = []
        self._doomed: set[str] = set()  # the packages that are known to be unfit

    def asking(self, name: str, scope: dict[str, Any] | None, names: Sequence[str], level: int) -> None:
        package = scope.get("__package__") if scope and level else None
        if self._untouched and (first := top(package or name)) in self._untouched:
            self._touch(first)
        self._statements.add((self._stack[-1], name, tuple(names), level, package))

    def _touch(self, package: str) -> None:
        """Copies a package's modules as the import first asks for it, since it leaves most alone."""
        if (modules := self._untouched.pop(package, None)) is not None:
            self._recorder.loaded.add(modules)
            self._recorder.loaded.edits([package])

    def answered(self, token: object) -> None:
        pass

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if "." not in name:
            self.step.found[name] = ""

    def loading(self, name: str) -> object:
        self.graph.imports[self._stack[-1]].add(name)
        self._touch(top(name))
        owners = map(self._shelf.owners.get, lineage(name)) if top(name) in self._shelf.owners else ()
        for step in self._shelf.with_needs(filter(None, owners)):
            for package in set(map(top, step.modules)):
                self._touch(package)
            self._shelf.bring_out(step, with_effects=False)
            self._recorder.loaded.add(step.modules)
            self._brought_out.append(step)
        if name in sys.modules:
            return None
        self._stack.append(name)
        if not self._any_code and self._is_programs(name):
            self.graph.blame(self._stack.pop(), "is a module of the program's own")
            raise _Abort
        return name, len(self.graph.writes)

    def loaded(self, token: Any, error: BaseException | None) -> None:
        name, writes = token
        with suppress(ValueError):
            self._stack.remove(name)
        self._loads.add(name)
        if error is None and top(name) not in sys.stdlib_module_names:
            self.graph.completed[name] = writes
        if name in generators.MODULES:
            self._generators.look()
        if (gauge := safety.gauge()) != self._gauge:
            before, self._gauge = self._gauge, gauge
            if any(map(int.__gt__, gauge, before)) and safety.problem(self._open_files):
                self._suspects.append(name)
                self._gauge = safety.gauge()

    @contextmanager
    def all_around(self) -> Iterator[None]:
        step, loaded = self.step, self._recorder.loaded
        before, libraries = set(sys.modules), binaries.loaded()
        started = time.process_time()
        # A hidden package's copy is from when other steps were out, and their patches with them.
        self._untouched.update({package: {} for package in set(map(top, self._shelf.owners))})
        for name, module in list(sys.modules.items()):
            self._untouched[top(name)][name] = module
        # The spies are about to replace some functions of these, and the copy must not have those.
        for package in self._untouched.keys() & {*sys.stdlib_module_names, "torch"}:
            self._touch(package)
        for name, table in import_spies.standard_tables().items():
            self._lists.add(name, table)
        with effects.holding_back(step), self._spying():
            yield
            import_hooks.watch(None)  # to put the spies away may resolve a lazy import
            self._stack.clear()
        step.seconds = time.process_time() - started
        self._take_modules(sys.modules.keys() - before)
        step.libraries = binaries.loaded_since(libraries)
        if step.libraries:
            step.others |= {"dlopen flags", "CPU count", "native libraries"}
            step.can_be_redone = top(step.root) not in step.modules
        self._take_edits(loaded.edits(step.packages - self._untouched.keys()))
        step.edits += self._lists.edits()
        if any(edit.name == "logging" for edit in step.edits):
            step.others.add("log handlers")  # basicConfig adds one only where there is none
        self._take_settings()
        effects.take_generators(step, self._generators)
        self._judge()

    @contextmanager
    def _spying(self) -> Iterator[None]:
        step = self.step

        with ExitStack() as stack:
            stack.enter_context(frame_modules.found_quickly())
            stack.enter_context(arrow.without_thread())
            stack.enter_context(import_spies.variables(self._read, self._wrote, self._searched))
            stack.enter_context(import_spies.arguments(step.others.add))
            stack.enter_context(import_spies.standard_input(self._wants_input))
            stack.enter_context(import_spies.cpus(step.others.add))
            stack.enter_context(import_spies.files(self._looked_at))
            stack.enter_context(import_spies.log_handlers(partial(self._lists.add, _HANDLERS)))
            stack.enter_context(import_spies.temporary_folders(self._made_folder))
            stack.enter_context(DeviceCounter(put_off=step.effects.append))
            stack.enter_context(registrations.kept_apart())
            sys.meta_path.insert(0, self)
            stack.callback(sys.meta_path.remove, self)
            self._generators.look()  # the spies may have imported `random`
            import_hooks.watch(self)
            stack.callback(import_hooks.watch, None)
            yield

    def _read(self, name: str, by: str = "") -> None:
        self.step.variables.add(name)
        if name not in self._of_a_rank:
            self.graph.reads[by or self._stack[-1]].add(name)
        else:
            # With the job's port it may be about to wait for ranks that do not exist yet.
            is_meeting = name in NEW_FOR_EACH_JOB
            self.graph.blame(by or self._stack[-1], f"reads {name}", for_one_rank=not is_meeting)
            if is_meeting and not by:
                raise _Abort
            if not (by or self._for_one_rank):
                self._go_on_without_effects()

    def _go_on_without_effects(self) -> None:
        """Lets an import that will be thrown away go on, to find its fit parts, but not act as a rank."""

        def audit(event: str, args: tuple[Any, ...]) -> None:
            is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event in _EFFECTS) and "__pycache__" not in str(args[:1]):
                stop()

        def stop(*_: object) -> None:
            if self._stack and top(self._stack[-1]) in self._doomed:
                raise _Abort

        if not self._doomed:
            sys.addaudithook(audit)
            time.sleep = stop
        self._doomed.update(map(top, self._stack))

    def _wrote(self, name: str, value: str, frame: FrameType) -> None:
        if frame.f_code.co_name == "setdefault" and frame.f_back:
            frame = frame.f_back
        self.graph.writes.append((self._stack[-1], name, value if value in frame.f_code.co_consts else None))

    def _searched(self, frame: FrameType) -> Callable[[str], object]:
        self.step.searchers.update(files := searchers(frame))
        for name in self._of_a_rank:
            if searches_for(files, name):
                self._read(name)
        return partial(self._read, by=self._stack[-1])

    def _wants_input(self) -> None:
        self.graph.blame(self._stack[-1], "reads its input")
        raise _Abort

    def _made_folder(self, folder: str) -> None:
        self._folders[folder] = self._stack[-1]

    def _looked_at(self, path: object, listed: bool = False) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._paths.add(os.path.join(os.fsdecode(path), "") if listed else os.fsdecode(path))

    def _take_modules(self, new: set[str]) -> None:
        step, graph, owners = self.step, self.graph, self._shelf.owners
        for importer, name, names, level, package in self._statements:
            if level and package:
                name = f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".")
            graph.imports[importer].add(name)
            if names and "__path__" in namespace(sys.modules.get(name)):
                graph.imports[importer].update(sys.modules.keys() & [f"{name}.{part}" for part in names])
        used = {module for name in set().union(*graph.imports.values()) for module in lineage(name)}
        step.packages = {*map(top, used), "builtins", "sys"}
        step.needs = list({owners[name] for name in used & owners.keys()})
        step.needs_whole = [need for need in step.needs if need.root in used]
        for name, module in list(sys.modules.items()):
            # Cython and multiprocessing put entries of their own there, which others look up directly.
            is_shared = name.startswith("_") and top(name) not in self._loads
            if name in new and name not in owners and not is_shared and self._is_libraries(name):
                step.modules[name] = module
                if is_extension(module):
                    self._recorder.native_packages.add(top(name))
        step.found = {name: location(name) for name in list(step.found)}
        # A library's own files change only with an installation, which shows in the first of them.
        firsts = (namespace(step.modules.get(name)).get("__file__") for name in (*step.found, step.root))
        step.files = {file: state_of(file) for file in firsts if isinstance(file, str)}
        searched = {os.path.join(os.path.abspath(entry), "") for entry in sys.path}
        for path in (path for path in self._paths if not path.endswith((".py", ".pyc", ".so"))):
            path = os.path.abspath(path) + os.sep * path.endswith(os.sep)
            if path not in searched and not re.search(_NOT_SETTINGS, path):
                step.files[path] = state_of(path)

    def _is_programs(self, module: str) -> bool:
        """A library may write a module into a folder that it puts on the path, and that is its own."""
        folders: Any = namespace(sys.modules.get(top(module))).get("__path__")
        is_plain_part = type(folders) is list and len(folders) == 1  # of a package that has been judged
        if is_plain_part or self._recorder.origins.of(module) != OWN:
            return False
        added = tuple(os.path.join(entry, "") for entry in sys.path if entry not in self.step.settings.path)
        place = location(top(module))
        return not (place.startswith(added) and os.path.getmtime(place) > self._began - 1)

    def _is_libraries(self, name: str) -> bool:
        package = top(name)
        if package == "rankrun" or package in sys.stdlib_module_names:
            return False
        return (
            package not in self._loads
            or self._recorder.origins.of(package) in (LIBRARY, OWN)
            or (not namespace(sys.modules.get(package)).get("__file__"))
        )

    def _take_edits(self, edits: list[Edit]) -> None:
        theirs = {(id(edit.target), id(edit.new)) for step in self._brought_out for edit in step.edits}
        # A table that gives out the step's code must not do so before the step has been checked. Its
        # neighbours may be its index, and so go with it.
        registries = {_holder(edit) for edit in edits if str(module_of(edit.new)) in self.step.modules}
        for edit in edits:
            package = top(edit.name)
            if (id(edit.target), id(edit.new)) in theirs:
                continue
            if package in sys.stdlib_module_names:
                # The rest is what its modules note for themselves, and they stay in sight.
                is_patch = callable(edit.new) and not edit.is_private and not is_module(edit.new)
                if (
                    (is_patch and not edit.is_resolution)
                    or package == "builtins"
                    or edit.key in effects.STREAMS
                ):
                    self.step.edits.append(edit)
            elif self._may_mirror(edit) and _holder(edit) not in registries:
                self.step.lasting_edits.append(edit)
            else:
                self.step.edits.append(edit)

    def _may_mirror(self, edit: Edit) -> bool:
        """Whether it may stand for native state, which cannot be hidden."""
        return edit.is_private and top(edit.name) in self._recorder.native_packages

    def _take_settings(self) -> None:
        before, after = self.step.settings, settings.current()
        # A variable that it sets to the value that it found is set all the same.
        written = {name for _, name, _ in self.graph.writes}
        variables = {name: it for name, it in before.variables.items() if name not in written}
        gone = {name: it for name, it in before.variables.items() if name not in after.variables}
        self.step.change = before._replace(variables=variables | gone), after
        if before.cpus != after.cpus:
            self.step.others.add("CPUs")

    def _judge(self) -> None:
        problem = safety.problem(self._open_files)
        for module in (self._suspects or [self.step.root]) if problem else ():
            self.graph.blame(module, problem)
        for folder, module in self._folders.items():
            if os.path.isdir(folder) and folder not in sys.path:  # there it holds code, which ranks only read
                self.graph.blame(module, "makes a temporary folder")
        step, graph = self.step, self.graph
        for file in step.libraries:
            if name := binaries.small_and_reads(
                file, ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID")
            ):
                files = {namespace(module).get("__file__"): each for each, module in step.modules.items()}
                step.variables.add(name)
                graph.blame(files.get(file, step.root), f"reads {name} in native code", for_one_rank=True)
        before, after = step.settings, step.change[1]
        graph.is_discreet = (
            self.is_complete
            and after == before._replace(variables=after.variables, native_variables=after.native_variables)
            and set(settings.changes(before, after).variables) <= {name for _, name, _ in graph.writes}
            and all(is_module(it.new) or it.name == _HANDLERS or self._may_mirror(it) for it in step.edits)
        )


def _holder(edit: Edit) -> str:
    """Names the module or class that has the edited variable."""
    return edit.name.rpartition(".")[0]
