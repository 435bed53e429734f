"""Keeps a copy of the project for the jobs that run in it, or are queued to, while no agent has it locked.

Each hold is a file in the copy's slot, with a registry entry that says how long it lasts.
"""

import contextlib
import os
import time

from rankrun._records import registry
from rankrun._records.ledger import names_in
from rankrun._records.registry import RegistryEntry
from rankrun._records.state import state_folder

_HOLDS = "holds"
_HANDOVER_TIME = 300.0  # for which an entry with neither a process nor a check holds


def slot_of(folder: str) -> str | None:
    """Returns the slot of the copy that the folder is in, if it is in one."""
    with contextlib.suppress(OSError):
        projects = os.path.realpath(state_folder("projects"))
        parts = os.path.relpath(os.path.realpath(folder), projects).split(os.sep)
        if len(parts) > 2 and parts[0] != os.pardir:
            return os.path.join(projects, *parts[:2])
    return None


def hold(slot: str, entry: RegistryEntry) -> None:
    """Holds the slot for as long as the entry lasts, in place of any hold with its id. Raises OSError."""
    os.makedirs(os.path.join(slot, _HOLDS), 0o700, exist_ok=True)
    registry.write(entry, os.path.join(slot, _HOLDS, entry.id))


def release(slot: str, id: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(slot, _HOLDS, f"{id}.json"))


def is_held(slot: str) -> bool:
    """Tells whether a job may still use the slot. In doubt one does. It may ask a scheduler."""
    for name in names_in(os.path.join(slot, _HOLDS)):
        if name.endswith(".json") and (entry := registry.read(os.path.join(slot, _HOLDS, name))):
            if _lasts(entry):
                return True
            release(slot, entry.id)
    return False


def _lasts(entry: RegistryEntry) -> bool:
    if entry.pid:
        return registry.may_be_alive(entry)
    if entry.check:
        return bool(registry.checked_state(entry))
    return time.time() < entry.started + _HANDOVER_TIME
