"""Carries out a driver's requests on a node, one at a time, on a thread of the agent's."""

import contextlib
import json
import os

from rankrun._shipping import messages as s
from rankrun._shipping import own_folder, slots
from rankrun._shipping.copy import WorkingCopy
from rankrun._shipping.entries import OTHER_VERSIONS, Entry, Versions, listing_of
from rankrun._shipping.line import CargoLine, packed
from rankrun._shipping.root import LEDGER
from rankrun._shipping.transfer import NO_ROOM, send_files, trouble_with
from rankrun._wire.codec import Message

REQUESTS = (s.Compare, s.OpenCopy, s.Supply, s.ListChanges, s.Wanted, s.Confirm)


class CopyServer:
    def __init__(self) -> None:
        self._slot: slots.CopySlot | None = None
        self._opened: s.OpenCopy | None = None
        self._folder = ""
        self._in_use = False

    def answer(self, line: CargoLine, request: Message, payload: bytes) -> tuple[Message, bytes]:
        """Gives the last answer to a request, and its payload. Raises LineCut."""
        script = request.script if isinstance(request, s.Compare | s.Supply) else []
        if script and _version_of(script[0]) != script[1]:
            why = f"the script {script[0]} is outside the project, and is missing or different there."
            return s.Trouble(f"{why} Run from a folder that holds it."), b""
        try:
            if isinstance(request, s.Compare):
                return s.Compared(own_folder.difference(request, _entries(payload))), b""
            if isinstance(request, s.OpenCopy):
                return self._open(request), b""
            assert self._slot
            if isinstance(request, s.Wanted):
                send_files(line, self._folder, payload, {})
                return s.Finished(), b""
            with self._slot.turn():
                if isinstance(request, s.Confirm):
                    return self._confirm(request, json.loads(payload)), b""
                copy = WorkingCopy(self._folder)
                if isinstance(request, s.Supply):
                    return self._supply(line, copy, request, _entries(payload)), b""
                return s.Changed(self._in_use, _beside(self._folder)), packed(copy.changes())
        except OSError as error:
            where = f"its copy of the project{self._folder and f' in {self._folder}'}"
            if error.errno in NO_ROOM:
                cure = "Make room there, or set XDG_STATE_HOME there to a folder that has some."
                return s.Trouble(f"there is no room for {where} ({trouble_with(error)}). {cure}"), b""
            return s.Trouble(f"it cannot use {where} ({trouble_with(error)}). Check that file."), b""

    def settle(self) -> None:
        """Notes that there is nothing to fetch, if ranks that have lost their driver wrote nothing."""
        with contextlib.suppress(OSError):
            if self._slot and self._slot.is_free() and not _has_changes(self._slot.folder):
                self._slot.mark_fetched()

    def release(self) -> None:
        if self._slot:
            self._slot.release()
        self._slot, self._opened, self._folder = None, None, ""

    def _open(self, request: s.OpenCopy) -> s.Opened:
        if request != self._opened:
            self.release()
            if request.folder and not os.path.isdir(request.folder):
                return s.Opened("", "", unfetched=False, is_new=False)
            if request.folder:
                self._slot, self._in_use = slots.visit(slots.slot_of(request.folder))
            else:
                self._slot, self._in_use = slots.claim(request.key, request.token), False
                slots.prune(_has_changes)
            self._folder = request.folder or os.path.join(self._slot.folder, "copy", request.name)
            os.makedirs(self._folder, exist_ok=True)
            self._opened = request
        assert self._slot
        is_new = not os.path.exists(os.path.join(self._folder, LEDGER))
        return s.Opened(self._folder, self._slot.claim, self._slot.unfetched, is_new)

    def _supply(self, line: CargoLine, copy: WorkingCopy, request: s.Supply, entries: list[Entry]) -> Message:
        assert self._slot
        linked: list[str] = []
        if request.own_folder:
            entries, linked = own_folder.with_its_data(request.own_folder, entries, request.ignored)
        aside = os.path.join(OTHER_VERSIONS, request.job, request.host.replace("/", "_"))
        return copy.supply(line, entries, aside, linked, unfetched=self._slot.unfetched)

    def _confirm(self, request: s.Confirm, versions: dict[str, str]) -> Message:
        assert self._slot
        if versions:
            WorkingCopy(self._folder).confirm(versions)
        if request.is_all:
            self._slot.mark_fetched()
        return s.Finished()


def _entries(payload: bytes) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads(payload)]


def _version_of(file: str) -> str:
    with contextlib.suppress(OSError):
        return Versions("/", {}).version_at(os.path.realpath(file))
    return ""


def _beside(copy: str) -> list[str]:
    """Names what ranks have written just outside the copy, by a path such as ../runs."""
    around, own = os.path.dirname(copy), (os.path.basename(copy), os.path.basename(LEDGER))
    return [it.path for it in listing_of(around) if it.name not in own and not it.name.endswith(".draft")]


def _has_changes(slot: str) -> bool:
    copies = [it.path for it in listing_of(os.path.join(slot, "copy")) if it.name != os.path.basename(LEDGER)]
    return len(copies) > 1 or any(WorkingCopy(folder).has_changes() for folder in copies)
