"""Reads this process and those above it, as they were started. Variables alone cannot tell who set them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rankrun._base import proc


class Ancestor(NamedTuple):
    name: str
    env: Mapping[str, str]
    """Empty where it may not be read, as for a daemon of root's."""
    words: Sequence[str] = ()


def ancestors() -> Iterator[Ancestor]:
    """Yields this process, its parent and so on, or nothing where there is no /proc."""
    pid = "self"
    while fields := proc.stat_fields(pid):
        env = dict(entry.partition("=")[::2] for entry in _words(f"{pid}/environ"))
        yield Ancestor(os.fsdecode(fields[2]), env, _words(f"{pid}/cmdline"))
        pid = fields[4].decode()


def parent_title(pid: int) -> str:
    """Returns the command line of the parent of `pid`; empty where /proc does not tell."""
    fields = proc.stat_fields(pid)
    return " ".join(_words(f"{int(fields[4])}/cmdline")).strip() if fields else ""


def from_prompt(session: int) -> bool:
    """Says whether this process was started by hand, from the program that leads `session` on a terminal."""
    own, leader = proc.stat_fields("self"), proc.stat_fields(session)
    # Only an interactive shell hands the terminal to a process group other than its own.
    if own and own[5] == own[8] != own[6]:
        return True
    # A shell or an interpreter that was given no program reads one from its terminal.
    bare = all(word.startswith("-") for word in _words(f"{session}/cmdline")[1:-1])
    return bool(leader) and leader[7] != b"0" and bare


def _words(path: str) -> list[str]:
    return os.fsdecode(proc.read(path)).split("\0")
