"""This process and those above it, as they were when each was started."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rankrun import _proc


class Ancestor(NamedTuple):
    name: str
    env: Mapping[str, str]
    """Empty where it may not be read, as for a daemon of root's."""
    words: Sequence[str] = ()


def ancestors() -> Iterator[Ancestor]:
    """This process, its parent and so on. Nothing where there is no /proc."""
    pid = "self"
    while fields := _proc.stat_fields(pid):
        env = dict(entry.partition("=")[::2] for entry in _words(f"{pid}/environ"))
        yield Ancestor(os.fsdecode(fields[2]), env, _words(f"{pid}/cmdline"))
        pid = fields[4].decode()


def parent_title(pid: int) -> str:
    """The command line of the parent of `pid`; empty where /proc does not tell."""
    fields = _proc.stat_fields(pid)
    return " ".join(_words(f"{int(fields[4])}/cmdline")).strip() if fields else ""


def _words(path: str) -> list[str]:
    return os.fsdecode(_proc.read(path)).split("\0")
