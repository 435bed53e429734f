"""Looks at a folder that a node has at the project's own path, and that is not the driver's."""

import contextlib
import os
from collections.abc import Sequence

from rankrun._shipping import slots
from rankrun._shipping.entries import FOLDER, LINK, Entry, Versions, listing_of, load, never_travels, save
from rankrun._shipping.messages import Compare


def difference(request: Compare, entries: Sequence[Entry]) -> str:
    """Names a file that the folder lacks or has in another version, or nothing if it has them all."""
    root, file = request.root, os.path.join(slots.project_folder(request.key), "own-folder.json")
    versions = Versions(root, load(file))

    def differs(entry: Entry) -> bool:
        with contextlib.suppress(OSError):
            if not entry.is_file:
                return versions.version_at(entry.path) != entry.version
            status = os.stat(os.path.join(root, entry.path))
            found = status.st_size == entry.size and versions.entry(entry.path, status)
            return not found or found.version != entry.version
        return True

    files = [entry for entry in entries if entry.version != FOLDER]
    found = next((entry.path for entry in files if differs(entry)), "")
    if versions.changed:
        save(file, versions.seen)
    return found or _spare_module(root, {*request.ignored, *(entry.path for entry in files)})


def _spare_module(root: str, known: set[str]) -> str:
    """Names a module that the driver no longer has, and that could still be imported here."""
    folders = {os.path.dirname(path) for path in known}
    paths = (os.path.join(at, it.name) for at in folders for it in listing_of(os.path.join(root, at)))
    return next((path for path in paths if path.endswith(".py") and path not in known), "")


def with_its_data(root: str, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Adds a link to each of its folders that the entries have nothing in, such as a dataset or a venv.

    A package is none of these: the driver may have deleted it.
    """
    filled = {os.path.dirname(entry.path) for entry in entries} | {""}
    taken = filled | {entry.path for entry in entries if entry.version != FOLDER}
    links = {}
    for folder in filled:
        for found in listing_of(os.path.join(root, folder)):
            path = os.path.join(folder, found.name)
            with contextlib.suppress(OSError):
                if path not in taken and not never_travels(found.name) and _holds_data(found.path):
                    links[path] = Entry(path, LINK + found.path, 0, 0, 0)
    return [*(entry for entry in entries if entry.path not in links), *links.values()], sorted(links)


def _holds_data(folder: str) -> bool:
    with os.scandir(folder) as inner:
        return next(inner, None) is not None and not os.path.exists(os.path.join(folder, "__init__.py"))
