"""The state of a process that an import may depend on, and how one such state differs from another.

Settings are read from the process itself. So it does not matter by which way a program has changed them.
"""

import ctypes
import os
import resource
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from rankrun._base import kernel, proc
from rankrun._environ.job_variables import differing
from rankrun._warm.origins import listing, top
from rankrun._warm.shims import built_in

_WARNING = 30
_LEAST_DEPTH = 200  # for a template's own calls
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK, resource.RLIMIT_MEMLOCK, resource.RLIMIT_NPROC)
# The shell and pytest change these all the time, and no import is known to mind.
_RESTLESS = {"_", "OLDPWD", "PWD", "SHLVL", "PYTEST_CURRENT_TEST"}


class Settings(NamedTuple):
    variables: dict[str, str]
    native_variables: dict[str, str]  # putenv and native code change these alone
    path: list[str]
    argv: list[str]
    folder: str
    cpus: list[int]
    limits: list[int]
    dlopen_flags: int
    locale: str
    time_zone: str
    umask: int
    recursion_limit: int
    socket_timeout: float | None
    log_level: int  # of the root logger
    log_handlers: int

    def with_variables(self, more: dict[str, str]) -> "Settings":
        return self._replace(variables=self.variables | more, native_variables=self.native_variables | more)


class Changes(NamedTuple):
    """What a program has changed. It has names only, since it is stored, and a value may be a secret."""

    variables: list[str]
    offered: list[str]  # the modules in folders that have come onto sys.path, left it or moved
    others: list[str]  # such as "working folder"; an import lists those that it depends on
    patched: list[str]  # attributes of modules, by their dotted names
    log_level: int = 100  # the root logger's, if it was lowered

    def union(self, other: "Changes") -> "Changes":
        a, b, c, d = (sorted({*ours, *theirs}) for ours, theirs in zip(self[:4], other[:4], strict=True))
        return Changes(a, b, c, d, min(self.log_level, other.log_level))


NO_CHANGES = Changes([], [], [], [])


def native_variables() -> dict[str, str]:
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(kernel.libc, "environ")
    # In one loop of C's, so that no other thread changes the list meanwhile.
    parts = (entry.partition("=") for entry in _decoded(list(takewhile(bool, entries or ()))))
    return {name: value for name, _, value in parts}


def python_variables() -> dict[str, str]:
    """Copies os.environ in a way that no spy on it takes for the program's doing."""
    variables = built_in.variables()
    return dict(zip(_decoded(variables), _decoded(variables.values()), strict=True))


def _decoded(words: Collection[bytes]) -> list[str]:
    """Decodes them in one call, since every check of an import reads all the variables."""
    return os.fsdecode(b"\0".join(words)).split("\0") if words else []


def current() -> Settings:
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""  # the program has removed it
    root = getattr(sys.modules.get("logging"), "root", None)
    return Settings(
        python_variables(),
        native_variables(),
        [entry for entry in sys.path if isinstance(entry, str)],
        [str(word) for word in (list.__iter__(sys.argv) if isinstance(sys.argv, list) else sys.argv or ())],
        folder,
        sorted(os.sched_getaffinity(0)),
        [resource.getrlimit(limit)[0] for limit in _LIMITS],
        sys.getdlopenflags(),
        built_in.locale(),
        str(time.tzname),
        int(proc.read("self/status").partition(b"Umask:")[2][:5] or b"22", 8),  # os.umask would change it
        sys.getrecursionlimit(),
        socket.getdefaulttimeout(),
        root.level if root else _WARNING,
        len(root.handlers) if root else 0,
    )


def adopt(wanted: Settings) -> None:
    """Gives a template those settings. An import may ask whether there are log handlers, but logs to none."""
    here = current()
    carry_over(here, wanted)
    sys.path[:] = wanted.path
    if here.log_handlers != wanted.log_handlers:
        import logging

        del logging.root.handlers[wanted.log_handlers :]
        logging.root.handlers += (
            logging.NullHandler() for _ in range(here.log_handlers, wanted.log_handlers)
        )


def carry_over(before: Settings, after: Settings) -> None:
    """Makes here the changes that led from one state to the other, and leaves all else."""
    for name in differing(before.variables, after.variables):
        if name in after.variables:
            os.environ[name] = after.variables[name]
        else:
            os.environ.pop(name, None)
    changed = differing(before.native_variables, after.native_variables)
    for name in changed | differing(before.variables, after.variables):
        value = after.native_variables.get(name)
        os.unsetenv(name) if value is None else os.putenv(name, value)
    if before.path != after.path:
        kept = next((index for index, entry in enumerate(after.path) if entry in before.path), 0)
        rest = [entry for entry in sys.path if entry in after.path or entry not in before.path]
        sys.path[:] = after.path[:kept] + rest + [it for it in after.path[kept:] if it not in before.path]
    if before.argv != after.argv:
        sys.argv[:] = after.argv
    if before.folder != after.folder:
        os.chdir(after.folder)
    if before.cpus != after.cpus:
        os.sched_setaffinity(0, after.cpus)
    for limit, old, new in zip(_LIMITS, before.limits, after.limits, strict=True):
        if old != new:
            with suppress(ValueError):  # the program has raised the hard limit too
                resource.setrlimit(limit, (new, resource.getrlimit(limit)[1]))
    if before.dlopen_flags != after.dlopen_flags:
        sys.setdlopenflags(after.dlopen_flags)
    if before.locale != after.locale:
        built_in.locale(after.locale)
    if before.time_zone != after.time_zone:
        time.tzset()
    if before.umask != after.umask:
        os.umask(after.umask)
    if before.recursion_limit != after.recursion_limit:
        sys.setrecursionlimit(max(after.recursion_limit, _LEAST_DEPTH))
    if before.socket_timeout != after.socket_timeout:
        socket.setdefaulttimeout(after.socket_timeout)
    if before.log_level != after.log_level:
        import logging

        logging.root.setLevel(after.log_level)


def changes(old: Settings, new: Settings) -> Changes:
    names = differing(old.variables, new.variables) | differing(old.native_variables, new.native_variables)
    moved = set(old.path) ^ set(new.path)
    if [it for it in old.path if it not in moved] != [it for it in new.path if it not in moved]:
        moved = {*old.path, *new.path}
    offered = sorted({top(entry) for folder in moved for entry in listing(folder or ".")})
    others = {
        "working folder": old.folder != new.folder,
        "name": old.argv[:1] != new.argv[:1],
        "arguments": old.argv != new.argv,
        "CPU count": len(old.cpus) != len(new.cpus),
        "CPUs": old.cpus != new.cpus,
        "dlopen flags": old.dlopen_flags != new.dlopen_flags,
        "locale": old.locale != new.locale,
        "time zone": old.time_zone != new.time_zone,
        "log handlers": bool(old.log_handlers) != bool(new.log_handlers),
    }
    found = Changes(sorted(names - _RESTLESS), offered, [name for name in others if others[name]], [])
    return found._replace(log_level=new.log_level) if new.log_level < old.log_level else found
