"""Keeps from one run to the next what could not be seen ahead: late imports, and unfit ones.

Each record is a file of its own, so that ranks and nodes never overwrite each other's news. None holds a
variable's value from the user or the program. Any may be lost or stale: that costs time, and nothing else.
"""

import json
import os
import sys
import time
from binascii import crc32
from contextlib import suppress
from typing import Any, NamedTuple

from rankrun._records.state import state_folder
from rankrun._warm.origins import identity, lineage, listing, location, top
from rankrun._warm.settings import NO_CHANGES, Changes, Settings
from rankrun._warm.taint import Part, Unfit

LATE, AHEAD, EARLY, NEXT = "late", "ahead", "early", "next"
_KEPT = 30 * 86400  # seconds, after a program's last news


class Lesson(NamedTuple):
    """What is known of one program's import of one module."""

    module: str
    # LATE: it comes after the scout's end. AHEAD: it comes after the ranks differ, or as tests are
    # collected, and is confirmed before any rank starts. EARLY: a scout sees it. NEXT: a branch imports
    # it straight after another module of its package.
    kind: str
    order: float = 0.0
    changes: Changes = NO_CHANGES  # since the scout's end
    why: str = ""  # it must not be preloaded
    stamp: str = ""  # of the program's files, for as long as `why` holds
    in_branch: bool = False  # only a branch may preload it
    missed: list[str] = []  # noqa: RUF012  (the runs that have loaded it since a rank last asked for it)
    where: str = "it"  # the program's line
    is_proven: bool = False  # a template has tried to import it a second time
    lazily: bool = False  # a library asked for it, as a part of itself
    variables: dict[str, str] | None = None  # as in a Part

    @property
    def is_trusted(self) -> bool:
        """Whether it is the one import whose undoing is tested with rankrun, and so needs no trial."""
        return self.lazily and self.module == "torch._dynamo"


class Memory:
    """The records of one program, and of its interpreter's libraries."""

    def __init__(self, program: str) -> None:
        self.name, self._root = program, ""
        with suppress(OSError):
            self._root = state_folder("imports")
        self._program, self._libraries = (self._folder(key) for key in (program, ""))

    def lessons(self) -> list[Lesson]:
        found = filter(None, map(self.lesson, listing(self._program)))
        return sorted(found, key=lambda lesson: lesson.order)

    def lesson(self, module: str) -> Lesson | None:
        with suppress(TypeError):
            lesson = Lesson(*_read(self._program, module))
            if lesson.module == module:
                return lesson._replace(changes=Changes(*lesson.changes))
        return None

    def learn(self, lesson: Lesson) -> None:
        self._write(self._program, lesson.module, lesson)

    def forget(self, module: str) -> None:
        with suppress(OSError):
            os.remove(os.path.join(self._program, module))

    def version(self) -> object:
        """Returns what changes with any news of the program."""
        return identity(self._program)

    def unfit(self, module: str, under: Settings) -> Unfit | None:
        """Returns what is known against this module, or else against a package of it."""
        for name in reversed(lineage(module)):
            with suppress(TypeError, ValueError):
                stamp, *fields = _read(self._libraries, name)
                unfit = Unfit(*fields)
                if stamp == _stamp(name, unfit, under):
                    return unfit._replace(parts=[Part(*part) for part in unfit.parts])
        return None

    def learn_unfit(self, module: str, unfit: Unfit, under: Settings) -> None:
        self._write(self._libraries, module, [_stamp(module, unfit, under), *unfit])

    def _folder(self, key: str) -> str:
        digest = crc32(ascii([sys.executable, key]).encode())
        return os.path.join(self._root, f"{digest:08x}") if self._root else ""

    def _write(self, folder: str, name: str, record: object) -> None:
        with suppress(OSError):
            if not os.path.isdir(folder):
                os.mkdir(folder, 0o700)
                self._prune()
            draft = os.path.join(folder, f".{os.uname().nodename}-{os.getpid()}")
            with open(draft, "w") as stream:
                text = json.dumps(record)
                stream.write(f"{_checksum(text)} {text}")
            os.replace(draft, os.path.join(folder, name))

    def _prune(self) -> None:
        for folder in (os.path.join(self._root, name) for name in listing(self._root)):
            with suppress(OSError):
                if os.path.getmtime(folder) < time.time() - _KEPT:
                    for name in listing(folder):
                        os.remove(os.path.join(folder, name))
                    os.rmdir(folder)


def _checksum(text: str) -> str:
    """Keeps out a record that is damaged, or that another rankrun wrote with other fields."""
    return f"{crc32(ascii([text, Lesson._fields, Changes._fields, Unfit._fields]).encode()):x}"


def _read(folder: str, name: str) -> Any:
    try:
        with open(os.path.join(folder or os.devnull, name)) as stream:
            checksum, _, text = stream.read().partition(" ")
        return json.loads(text) if checksum == _checksum(text) else None
    except (OSError, ValueError):
        return None


def _stamp(module: str, unfit: Unfit, under: Settings) -> str:
    """Returns what changes with any installation beside this package, or a variable that may be the cause.

    The variables have so few bits of it that nothing can be learned of their values.
    """
    values = crc32(ascii([*map(under.variables.get, unfit.variables)]).encode()) & 0xFFF
    place = location(top(module))
    is_package = os.path.basename(place).startswith("__init__.")
    folder = os.path.dirname(os.path.dirname(place) if is_package else place)
    names = [name for name in listing(folder) if name.endswith("-info")]
    return f"{crc32(ascii([place, identity(place), sorted(names)]).encode()):x} {values}"
