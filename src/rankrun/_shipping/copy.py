"""Keeps a node's copy of a project equal to the driver's, and knows what the ranks have changed in it.

Its ledger has the version of each path that the driver is known to have, since it gave that or got it
back. Only such a version is ever replaced or removed.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence

from rankrun._base.files import other_names
from rankrun._shipping.entries import (
    FOLDER,
    OTHER_VERSIONS,
    Entry,
    Versions,
    is_digest,
    is_made_anew,
    listing_of,
    load,
    remove_tree,
    save,
    walk,
)
from rankrun._shipping.line import CargoLine
from rankrun._shipping.messages import Supplied
from rankrun._shipping.root import LEDGER
from rankrun._shipping.slots import slot_of
from rankrun._shipping.transfer import Placer, Staging, make_ignored_folder


class WorkingCopy:
    """It is made anew for each request, since other agents may have changed the ledger. Raises OSError."""

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, os.path.normpath(os.path.join(folder, LEDGER))
        ledger = load(self._file)
        self._known: dict[str, str] = ledger.get("known", {})
        self._versions = Versions(folder, ledger.get("seen", {}))
        # The links to files in the node's own folder, each with that file's size and time.
        self._linked: dict[str, list[int]] = ledger.get("linked", {})
        self._saved = dict(self._known), self._linked
        for path, version in ledger.get("arriving", {}).items():  # an agent died as it placed them
            if self._versions.version_at(path) == version:
                self._known[path] = version

    def supply(
        self, line: CargoLine, entries: Sequence[Entry], aside: str, links: list[str], *, unfetched: bool
    ) -> Supplied:
        """Takes on these entries. What is in their way and has not come back moves to the folder `aside`."""
        present = dict(self._walk({entry.path for entry in entries}))
        wanted, strange, own = [], [], []
        for entry in entries:
            status, known = present.get(entry.path), self._known.get(entry.path)
            have = self._versions.version(entry.path, status)
            if have == entry.version:
                self._known[entry.path] = have
                if entry.is_file and status and stat.S_IMODE(status.st_mode) != entry.mode:
                    os.chmod(os.path.join(self._folder, entry.path), entry.mode)
            elif have and unfetched and known == entry.version and not entry.path.endswith(".py"):
                own.append(entry.path)
            else:
                wanted.append(entry)
                strange += [entry.path] * (have not in ("", known))
        staging = Staging(os.path.join(slot_of(self._folder), "incoming"))
        if unsteady := staging.receive(line, (entry for entry in wanted if entry.is_file)):
            return Supplied([entry.path for entry in unsteady], [], [], [])
        if wanted:
            self._save({entry.path: entry.version for entry in wanted})
        self._remove(self._known.keys() - {entry.path for entry in entries}, present)
        moved = self._place(sorted(wanted), staging, set(strange), aside)
        staging.remove()
        marks = {path: self._linked.get(path) or self._mark(path) for path in links}
        self._linked = {path: mark for path, mark in marks.items() if mark}
        if wanted or self._versions.changed or (self._known, self._linked) != self._saved:
            self._save()
        return Supplied([], moved, own, links)

    def changes(self) -> list[tuple[Entry, str]]:
        """Gives each entry that the driver lacks, and the version that it took the place of."""
        found = []
        for path, status in self._walk():
            if path in self._linked and self._mark(path) not in ([], self._linked[path]):
                status = os.stat(os.path.join(self._folder, path))  # it was written through the link
            known = self._known.get(path)
            is_same = known and known == self._versions.version(path, status)
            if not is_same and (entry := self._versions.entry(path, status)):
                found.append((entry, known or ""))
        if self._versions.changed:
            self._save()
        return found

    def has_changes(self) -> bool:
        """Says the same more quickly, since it reads no new file."""
        return any(
            path not in self._known or self._versions.version(path, status) != self._known[path]
            for path, status in self._walk()
        )

    def confirm(self, versions: Mapping[str, str]) -> None:
        for path, version in versions.items():
            if path in self._linked and is_digest(version) and (mark := self._mark(path)):
                self._linked[path] = mark
            else:
                self._known[path] = version
        self._save()

    def _walk(self, coming: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
        """Passes over the environments and caches that were made here, which are this node's own."""

        def is_own(folder: str) -> bool:
            return folder not in self._known and folder not in coming and is_made_anew(self._folder, folder)

        return walk(self._folder, skip=is_own)

    def _mark(self, link: str) -> list[int]:
        """Gives the size and time of the file behind a link, or nothing if this is no such link."""
        file = os.path.join(self._folder, link)
        if not (os.path.islink(file) and os.path.isfile(file)):
            return []
        status = os.stat(file)
        return [status.st_size, status.st_mtime_ns]

    def _remove(self, paths: set[str], present: Mapping[str, os.stat_result]) -> None:
        """Removes what the project no longer has, unless it was changed here."""
        for path in sorted(paths, reverse=True):
            file, have = os.path.join(self._folder, path), self._versions.version(path, present.get(path))
            if have == self._known[path] == FOLDER:
                remove_tree(os.path.join(file, "__pycache__"))
                with contextlib.suppress(OSError):  # it holds something that has not come back
                    os.rmdir(file)
            elif have == self._known[path]:
                os.unlink(file)
            if not os.path.lexists(file):
                del self._known[path]
                self._versions.seen.pop(path, None)

    def _place(self, entries: Sequence[Entry], staging: Staging, strange: set[str], aside: str) -> list[str]:
        placer, moved = Placer([(entry, staging) for entry in entries if entry.is_file]), []
        for entry in entries:
            file, known = os.path.join(self._folder, entry.path), self._known.get(entry.path)
            if known == FOLDER:
                remove_tree(os.path.join(file, "__pycache__"))
                with contextlib.suppress(OSError):
                    os.rmdir(file)
            if (entry.path in strange or known == FOLDER) and os.path.lexists(file):
                self._set_aside(entry.path, aside)
                moved.append(entry.path)
            elif known and entry.version == FOLDER:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file)
            if known and file.endswith(".py"):
                _forget_bytecode(file)
            placer.place(entry, file)
            self._known[entry.path] = entry.version
            if entry.is_file:
                self._versions.learn(entry.path, os.lstat(file), entry.version)
        return moved

    def _set_aside(self, path: str, aside: str) -> None:
        make_ignored_folder(os.path.join(self._folder, OTHER_VERSIONS))
        names = other_names(os.path.join(self._folder, aside, path))
        os.makedirs(
            os.path.dirname(free := next(it for it in names if not os.path.lexists(it))), exist_ok=True
        )
        os.rename(os.path.join(self._folder, path), free)

    def _save(self, arriving: Mapping[str, str] | None = None) -> None:
        save(
            self._file,
            {
                "known": self._known,
                "linked": self._linked,
                "seen": self._versions.seen,
                "arriving": arriving or {},
            },
        )


def _forget_bytecode(source: str) -> None:
    """Python would take it for that of an edit with the same size, made in the same second."""
    folder, name = os.path.split(source.removesuffix("py"))
    for found in listing_of(os.path.join(folder, "__pycache__")):
        if found.name.startswith(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(found.path)
