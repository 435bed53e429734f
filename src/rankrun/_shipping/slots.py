"""Gives out the places of a project's copies on a node, and removes those that nobody has used for long.

    projects/KEY/gate              locked while a slot is given out
    projects/KEY/SLOT/copy/NAME/   the copy, with its ledger beside it
                      users        locked, shared, by each agent that uses it
                      turn         locked while its files are compared or changed
                      claim-TOKEN  names the driver whose agents those are
                      unfetched    ranks have run in it, and not all that they wrote has come back

A job takes the first free slot, so that only changes travel, and jobs at one time never share files.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import time
from collections.abc import Callable, Iterator

from rankrun._records import holds
from rankrun._records.state import state_folder
from rankrun._shipping.entries import listing_of, remove_tree

KEPT_DAYS = 30

_UNFETCHED = "unfetched"


class CopySlot:
    """One agent's use of a slot, until `release`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.claim = os.urandom(8).hex()
        self._users = _open(os.path.join(folder, "users"))

    @property
    def unfetched(self) -> bool:
        return is_unfetched(self.folder)

    def mark_fetched(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, _UNFETCHED))

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return _locked(os.path.join(self.folder, "turn"))

    def is_free(self) -> bool:
        """Takes it if no agent uses it, and no detached or queued job."""
        return take_lock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB) and not holds.is_held(self.folder)

    def share(self) -> None:
        take_lock(self._users, fcntl.LOCK_SH)
        os.utime(self._users)

    def release(self) -> None:
        if self._users >= 0:
            os.close(self._users)
        self._users = -1


def project_folder(key: str) -> str:
    folder = os.path.join(os.path.realpath(state_folder("projects")), key)
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def claim(key: str, token: str) -> CopySlot:
    """Takes the slot that this driver's other agents have, or else a free one. Raises OSError."""
    project = project_folder(key)
    with _locked(os.path.join(project, "gate")):
        numbers = sorted(int(found.name) for found in listing_of(project) if found.name.isdecimal())
        folders = [os.path.join(project, str(number)) for number in numbers]
        ours = [folder for folder in folders if os.path.islink(os.path.join(folder, f"claim-{token}"))]
        unused = (os.path.join(project, str(number)) for number in itertools.count() if number not in numbers)
        # What an earlier job has left behind is to come back first.
        for folder in itertools.chain(ours, sorted(folders, key=lambda it: not is_unfetched(it)), unused):
            os.makedirs(folder, 0o700, exist_ok=True)
            slot = CopySlot(folder)
            if (folder in ours and not holds.is_held(folder)) or slot.is_free():
                break
            slot.release()
        slot.claim = _sign(slot.folder, f"claim-{token}", slot.claim)
        slot.share()
    return slot


def visit(folder: str) -> tuple[CopySlot, bool]:
    """Takes this very slot, and says whether a job may be using it. Raises OSError."""
    with _locked(os.path.join(os.path.dirname(folder), "gate")):
        slot = CopySlot(folder)
        in_use = not slot.is_free()
        slot.share()
    return slot, in_use


def slot_of(copy: str) -> str:
    return os.path.dirname(os.path.dirname(copy))


def is_unfetched(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _UNFETCHED))


def mark_unfetched(folder: str) -> None:
    os.close(_open(os.path.join(folder, _UNFETCHED)))


def prune(has_changes: Callable[[str], bool]) -> None:
    """Removes the old slots of which all has come back."""
    long_ago = time.time() - KEPT_DAYS * 86400
    for project in listing_of(state_folder("projects")):
        for found in listing_of(project.path):
            with contextlib.suppress(OSError):
                if os.stat(f"{found.path}/users").st_mtime < long_ago and not is_unfetched(found.path):
                    _prune(found.path, has_changes)


def _prune(folder: str, has_changes: Callable[[str], bool]) -> None:
    with _locked(os.path.join(os.path.dirname(folder), "gate")):
        slot = CopySlot(folder)
        try:
            if slot.is_free() and not has_changes(folder):
                remove_tree(folder)
            else:
                os.utime(os.path.join(folder, "users"))  # so that not every job looks into it
        finally:
            slot.release()


def _sign(folder: str, name: str, claim: str) -> str:
    """Gives the first claim of this name. A link is made in one step even where locks reach no other node."""
    for found in listing_of(folder):
        if found.name.startswith("claim-") and found.name != name:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(found.path)
    with contextlib.suppress(FileExistsError):
        os.symlink(claim, os.path.join(folder, name))
    return os.readlink(os.path.join(folder, name))


def _open(file: str) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT, 0o600)


def take_lock(fd: int, how: int) -> bool:
    try:
        fcntl.flock(fd, how)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # mounted without locks
            raise
    return True


@contextlib.contextmanager
def _locked(file: str) -> Iterator[None]:
    fd = _open(file)
    try:
        take_lock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
