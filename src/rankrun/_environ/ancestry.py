"""This process and those above it, as they were when each was started."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Ancestor(NamedTuple):
    name: str
    env: Mapping[str, str]
    """Empty where it may not be read, as for a daemon of root's."""
    words: Sequence[str] = ()


def ancestors() -> Iterator[Ancestor]:
    """This process, its parent and so on. Nothing where there is no /proc."""
    pid = "self"
    while pid != "0" and (stat := _read(f"/proc/{pid}/stat")):
        head, _, tail = stat.rpartition(")")  # The name may hold brackets and spaces.
        entries = _read(f"/proc/{pid}/environ").split("\0")
        env = dict(entry.partition("=")[::2] for entry in entries)
        yield Ancestor(head.partition("(")[2], env, _read(f"/proc/{pid}/cmdline").split("\0"))
        pid = tail.split()[1]


def parent_title(pid: int) -> str:
    """The command line of the parent of `pid`; empty where /proc does not tell."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return _read(f"/proc/{fields[1]}/cmdline").replace("\0", " ").strip() if fields else ""


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
