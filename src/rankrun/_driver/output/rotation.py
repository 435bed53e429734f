"""Moves earlier jobs' files aside in a --log-dir that is used again, and deletes the oldest of them.

It touches a file only if a ledger or a report shows that rankrun wrote it.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable

from rankrun._base.files import other_names
from rankrun._records import registry
from rankrun._records.ledger import (
    REPORT,
    Item,
    Ledger,
    earlier_in,
    is_folder,
    ledgers_in,
    plain_file,
)
from rankrun._records.run_id import RUN_ID

KEPT_EARLIER = 10


def set_aside(folder: str, run_id: str) -> None:
    """Moves the files of jobs that have ended into earlier/<run id>/. Raises OSError."""
    over = [ledger for ledger in ledgers_in(folder) if not ledger.may_be_running()]
    names = [] if over else _listed_by_report(folder)
    if not over and not names:
        return
    earlier = os.path.join(folder, make_folder(folder, "earlier", RUN_ID)[0])
    place = os.path.join(earlier, run_id)
    os.makedirs(place, exist_ok=True)
    folders = [os.path.dirname(name) for name in names]
    for ledger in over:
        moved = ledger._replace(folder=place)
        with contextlib.suppress(FileNotFoundError):  # another node of this job was quicker
            os.rename(ledger.path, moved.path)
            items = moved.items()
            names += [item.name for item in items if _is_there(folder, item, or_longer=True)]
            folders += [item.name for item in items if not item.role]
    for name in dict.fromkeys(names):
        if not os.path.lexists(target := os.path.join(place, name)):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(os.path.join(folder, name), target)
    _remove_if_empty(os.path.join(folder, name) for name in folders if name)
    places = [place for place in earlier_in(folder) if ledgers_in(place)][:-KEPT_EARLIER]
    if places and os.path.realpath(folder) not in registry.folders_in_use():
        for place in places:
            _delete(ledgers_in(place), place)


def make_folder(parent: str, role: str, usual: re.Pattern[str]) -> tuple[str, bool]:
    """Makes or finds a folder, and returns its name and whether it is new.

    One that holds other than the `usual` entries is the user's, and another name is tried.
    """
    names = other_names(role)
    while True:
        path = os.path.join(parent, name := next(names))
        try:
            os.mkdir(path)
        except FileExistsError:
            if is_folder(path) and all(map(usual.fullmatch, os.listdir(path))):
                return name, False
        else:
            return name, True


def _is_there(folder: str, item: Item, *, or_longer: bool = False) -> bool:
    with contextlib.suppress(OSError), plain_file(folder, item.name) as file:
        return item.fits(file) or (or_longer and item.may_have_grown_into(file))
    return False


def _delete(ledgers: list[Ledger], place: str) -> None:
    items = [item for ledger in ledgers for item in ledger.items()]
    with contextlib.suppress(OSError):
        for item in items:
            if _is_there(place, item):
                os.unlink(os.path.join(place, item.name))
        for ledger in ledgers:
            os.unlink(ledger.path)
    _remove_if_empty([*{os.path.join(place, item.name.split("/")[0]) for item in items}, place])


def _remove_if_empty(folders: Iterable[str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _listed_by_report(folder: str) -> list[str]:
    """Lists the files of a job without a ledger: its report, and the logs that it names and postdates."""
    try:
        with plain_file(folder, REPORT) as file:
            if file.read(len(start := b'{"format": 1, "status": ')) != start:
                return []
            report, written = json.loads(start + file.read()), os.fstat(file.fileno()).st_mtime_ns
        paths = [rank["log"] for one in (*report["attempts"], report) for rank in one["ranks"] if rank["log"]]
        names = [os.path.relpath(os.path.realpath(path), os.path.realpath(folder)) for path in paths]
        for name in names:
            if not re.fullmatch(r"(attempt-\d+/)?rank-\d+\.log", name):
                return []
            with plain_file(folder, name) as file:
                if os.fstat(file.fileno()).st_mtime_ns > written:
                    return []
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return []
    return [*names, REPORT] if names else []
