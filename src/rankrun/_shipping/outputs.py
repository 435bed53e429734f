"""Remembers what ranks have written in a project, so that a later attempt or job finds it on every node."""

import contextlib
import os
import time
from collections.abc import Mapping
from functools import partial

from rankrun._shipping.credentials import is_credential
from rankrun._shipping.entries import OTHER_VERSIONS, is_made_anew, listing_of, load, save, walk
from rankrun._shipping.root import is_within, leave_mark


class Outputs:
    """For each path it has the file with the ranks' version: the path itself, or one that was set aside.

    Its methods raise OSError.
    """

    def __init__(self, root: str, folder: str) -> None:
        self._root, self._folder = root, folder
        os.makedirs(folder, 0o700, exist_ok=True)

    def add(self, files: Mapping[str, str]) -> None:
        """Each call writes a record, so that jobs at one time lose none."""
        # A rank may have made the file that its user later fills with a secret.
        if plain := {
            path: file
            for path, file in files.items()
            if not (is_credential(path) or is_within(path, OTHER_VERSIONS))
        }:
            save(os.path.join(self._folder, f"{time.time_ns():020}-{os.getpid()}.json"), plain)

    def now(self) -> int:
        """Tells the time by the clock of the project's file server."""
        if not (mark := leave_mark(self._root, os.urandom(8).hex())):
            return time.time_ns()
        made = os.stat(mark).st_ctime_ns
        os.unlink(mark)
        return made

    def add_changed_since(self, moment: int) -> None:
        """Finds what ranks wrote in the project itself, for the nodes of their job that have a copy."""
        found = walk(self._root, skip=partial(is_made_anew, self._root))
        self.add({path: path for path, status in found if status.st_ctime_ns >= moment})

    def current(self) -> dict[str, str]:
        """Gives those that are still there, and gathers them in one record."""
        records = sorted(it.path for it in listing_of(self._folder) if it.name.endswith(".json"))
        pairs = [pair for record in records for pair in load(record).items()]
        files = dict(pairs) | {path: path for path, file in pairs if path == file}
        there = {path: file for path, file in files.items() if self._is_there(path, file)}
        if len(records) > 1 or there != files:
            with contextlib.suppress(OSError):
                save(records[-1], there)
                for record in records[:-1]:
                    os.unlink(record)
        return there

    def _is_there(self, path: str, file: str) -> bool:
        """A version that lies aside counts while its place is taken. Who clears that means to start anew."""
        if not os.path.lexists(os.path.join(self._root, file)):
            return False
        while path and not os.path.lexists(place := os.path.join(self._root, path)):
            path = os.path.dirname(path)
        return path == file or bool(path and (os.path.islink(place) or not os.path.isdir(place)))
