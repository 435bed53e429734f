"""Looks at a folder that a node has at the project's own path, and that is not the driver's."""

import contextlib
import os
from collections.abc import Collection, Sequence

from rankrun._shipping import slots
from rankrun._shipping.entries import (
    FOLDER,
    LINK,
    OTHER_VERSIONS,
    Entry,
    Versions,
    listing_of,
    load,
    never_travels,
    save,
)
from rankrun._shipping.messages import Compare
from rankrun._shipping.root import is_within

_MOST_LINKS = 1000  # in one folder. One with more is linked as a whole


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
    return found or _spare_module(root, {*request.ignored, *(entry.path for entry in entries)})


def _spare_module(root: str, known: set[str]) -> str:
    """Names a module that the driver no longer has, and that could still be imported here."""
    folders = {os.path.dirname(path) for path in known}
    paths = (os.path.join(at, it.name) for at in folders for it in listing_of(os.path.join(root, at)))
    return next((path for path in paths if path not in known and _is_module(os.path.join(root, path))), "")


def with_its_data(
    root: str, entries: Sequence[Entry], ignored: Collection[str]
) -> tuple[list[Entry], list[str]]:
    """Adds a link to whatever it has besides the entries, such as a dataset, a checkpoint or a venv.

    A module is none of these, unless the driver has it too: that may have deleted it.
    """
    given: dict[str, dict[str, Entry]] = {"": {}} | {it.path: {} for it in entries if it.version == FOLDER}
    for entry in entries:
        given[os.path.dirname(entry.path)][os.path.basename(entry.path)] = entry
    links: list[str] = []
    whole: list[str] = []
    for folder, names in sorted(given.items()):
        if any(is_within(folder, above) for above in whole):
            continue
        with contextlib.suppress(OSError):
            more = [it.name for it in listing_of(os.path.join(root, folder)) if it.name not in names]
            if folder and len(more) > _MOST_LINKS and _has_all(root, folder, entries):
                whole.append(folder)
                continue
            paths = (os.path.join(folder, name) for name in more if not never_travels(name))
            links += [path for path in paths if path in ignored or not _is_module(os.path.join(root, path))]
    links = sorted(path for path in links + whole if path != OTHER_VERSIONS)
    kept = [entry for entry in entries if not any(is_within(entry.path, folder) for folder in whole)]
    return [*kept, *(Entry(path, LINK + os.path.join(root, path), 0, 0, 0) for path in links)], links


def _has_all(root: str, folder: str, entries: Sequence[Entry]) -> bool:
    versions = Versions(root, {})
    return all(versions.version_at(it.path) == it.version for it in entries if is_within(it.path, folder))


def _is_module(path: str) -> bool:
    if path.endswith(".py") or os.path.exists(os.path.join(path, "__init__.py")):
        return True
    with contextlib.suppress(OSError), os.scandir(path) as inner:  # a namespace package has nothing else
        names = (it.name for it in inner if not never_travels(it.name))
        return next(names, "").endswith(".py") and all(name.endswith(".py") for name in names)
    return False
