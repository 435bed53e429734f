"""Notices, in any Python below a --no-python command, whether it turns out to matter to the job.

It does if it meets the other ranks, for which this wraps `torch.distributed.rendezvous.rendezvous`, or if it
ends with an exception, which an exit handler finds in `sys.last_value`. Until then nothing of rankrun is
loaded, so this file imports none.
"""

import atexit
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # typing would slow the start of each helper
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15, torch 2.6 to 2.16"

VARIABLE = "RANKRUN_AGENT"  # its address, the rank, the world's size, 1 if PYTHONPATH was empty, the job's id
_RENDEZVOUS = "torch.distributed.rendezvous"


def install(site: str, position: int) -> None:
    """Sets the hooks. `site` is the entry of PYTHONPATH that led here, and had this place in sys.path."""
    given = os.environ.get(VARIABLE, "").split(" ", 4)
    if len(given) < 5:
        return
    address, rank, size, was_empty, job = given
    ours = ":".join(filter(None, [site, os.environ.get("RANKRUN_FROZEN")]))
    if was_empty == "1" and os.environ.get("PYTHONPATH") != ours:
        # PYTHONPATH=$PYTHONPATH:lib would have had an empty entry, which programs rely on for this folder.
        sys.path.insert(position, os.getcwd())
    if job == os.environ.get("TORCHELASTIC_RUN_ID"):  # or else it belongs to a launcher within the job
        hooks = _Hooks(site, address, (int(rank), int(size)))
        sys.meta_path.insert(0, hooks)
        atexit.register(hooks.at_exit)  # the first, so it runs last


def uncaught_error() -> BaseException | None:
    """Returns the exception that has ended the program. pytest and consoles note there ones that did not."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    return error if trace and not trace.tb_frame.f_back and not hasattr(sys, "ps1") else None


class _Hooks:
    def __init__(self, site: str, address: str, place: tuple[int, int]) -> None:
        self._address, self._place, self._pid = address, place, os.getpid()
        self._path = list(sys.path)  # which the program's own folder has not joined yet
        self._home = os.path.normpath(os.path.join(site, "../../../.."))
        self._visit: Any = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _RENDEZVOUS:
            return None
        sys.meta_path.remove(self)
        spec: ModuleSpec | None = import_module("importlib.util").find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_wrap(module: "Any") -> None:
                execute(module)
                module.rendezvous = self._wrapped(module.rendezvous)

            spec.loader.exec_module = execute_then_wrap  # type: ignore[method-assign]
        return spec

    def at_exit(self) -> None:
        if os.getpid() == self._pid and (self._visit or uncaught_error()):
            sys.path[:0] = self._path  # or a file of the program's could run in place of a standard module
            self._tell("leave")
            del sys.path[: len(self._path)]

    def _wrapped(self, plain: "Callable[..., Any]") -> "Callable[..., Any]":
        def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: object) -> "Any":
            named = zip((rank, world_size), ("RANK", "WORLD_SIZE"), strict=True)
            place = [os.environ.get(name) if given == -1 else str(given) for given, name in named]
            if os.getpid() == self._pid and place == list(map(str, self._place)):
                self._tell("join")
            return plain(url, rank, world_size, **options)

        wrapper: Callable[..., Any] = import_module("functools").wraps(plain)(rendezvous)
        return wrapper

    def _tell(self, event: str) -> None:
        try:
            if not self._visit:
                self._load_rankrun()
                main = import_module("rankrun._rank.wrapped.main")
                self._visit = main.Visit(self._address, self._place[0], uncaught_error)
            getattr(self._visit, event)()
        except Exception:
            pass  # this Python is none of rankrun's choosing, and its program must run as it would have

    def _load_rankrun(self) -> None:
        """Takes this Python's own if it has one, since the program may import that too."""
        spec = PathFinder.find_spec("rankrun", [*self._path, self._home])
        if "rankrun" not in sys.modules and spec and spec.loader:
            sys.modules["rankrun"] = import_module("importlib.util").module_from_spec(spec)
            spec.loader.exec_module(sys.modules["rankrun"])
