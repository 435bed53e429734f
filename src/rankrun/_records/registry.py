"""Lists what this user has running, so that `rankrun ps` and `stop` can find it.

Each job, kept template, group of leftover processes or submitted job has a file in a private folder, and a
socket beside it if it takes requests. A process that is killed leaves its file, so readers check each one.
"""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankrun._base import proc
from rankrun._records.state import state_folder, write_whole

_LONGEST_ADDRESS = 100  # bytes; sun_path holds 104 on macOS and 108 on Linux
_CHECK_TIME = 30.0
_LONGEST_LIFE = 60 * 86400.0  # of a process on another machine, which cannot be looked at


class RegistryEntry(NamedTuple):
    """Describes one thing that is running."""

    id: str
    kind: str  # such as job; only a job has a socket
    command: str  # for people to read
    started: float
    host: str
    pid: int | None  # the process that it lasts as long as, and that SIGTERM ends it through
    birth: list[str]  # tells that process from a later one with its pid
    check: list[str]  # without a process: a command that prints its state, or nothing once it is over
    cancel: list[str]  # likewise, one that ends it
    log_folder: str | None


watchers: list[Callable[[RegistryEntry], object]] = []  # each hears of every entry that this process adds


def register(
    id: str,
    kind: str,
    command: str,
    *,
    pid: int | None = None,
    check: Sequence[str] = (),
    cancel: Sequence[str] = (),
    log_folder: str | None = None,
) -> RegistryEntry:
    """Adds an entry, given a pid or else both commands. Raises OSError."""
    entry = entry_for(id, kind, command, pid)._replace(
        check=[*check], cancel=[*cancel], log_folder=log_folder
    )
    announce(entry)
    write(entry, _path(id, ""))
    return entry


def announce(entry: RegistryEntry) -> None:
    for watcher in watchers:
        watcher(entry)


def entry_for(id: str, kind: str, command: str, pid: int | None) -> RegistryEntry:
    """Makes an entry that begins now, and lists it nowhere."""
    birth = birth_of(pid) if pid else []
    return RegistryEntry(id, kind, command, time.time(), _host(), pid, birth, [], [], None)


def write(entry: RegistryEntry, stem: str) -> None:
    """Writes the entry to STEM.json. Raises OSError."""
    write_whole(f"{stem}.json", entry._asdict())


def read(path: str) -> RegistryEntry | None:
    """Gives None for an entry that has just ended, or is another version's."""
    with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
        return RegistryEntry(**json.load(file))
    return None


def remove(id: str) -> None:
    for suffix in (".json", ".sock"):
        with contextlib.suppress(OSError):
            os.unlink(_path(id, suffix))


def entries() -> list[RegistryEntry]:
    """Lists this machine's entries, oldest first, and removes those whose process has ended."""
    return sorted((entry for entry in _all() if not is_elsewhere(entry)), key=lambda entry: entry.started)


def folders_in_use() -> set[str]:
    """Returns the real paths of log folders that ended jobs' processes, on any machine, may write to."""
    recent = time.time() - _LONGEST_LIFE
    left = (entry for entry in _all() if entry.kind == "leftovers")
    live = (entry for entry in left if entry.started > recent or is_alive(entry))
    return {os.path.realpath(entry.log_folder) for entry in live if entry.log_folder}


def is_alive(entry: RegistryEntry) -> bool:
    return bool(entry.pid and is_running(entry.pid, entry.birth))


def may_be_alive(entry: RegistryEntry) -> bool:
    """Tells whether the entry's process runs, or is on another machine and not too old to."""
    return entry.started > time.time() - _LONGEST_LIFE if is_elsewhere(entry) else is_alive(entry)


def checked_state(entry: RegistryEntry) -> str:
    """Runs the check of an entry that has no process. The state is empty once it is over."""
    import subprocess

    try:
        found = subprocess.run(
            entry.check, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_CHECK_TIME
        )
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    state = " ".join(found.stdout.lower().split()[:1])
    is_forgotten = "Invalid job id" in found.stderr  # as Slurm says, minutes after a job's end
    return state or ("unknown" if found.returncode and not is_forgotten else "")


def is_running(pid: int, birth: list[str]) -> bool:
    """Tells whether the process with this pid and birth still runs. Only Linux can check the birth."""
    if sys.platform == "linux":
        return bool(birth) and birth_of(pid) == birth
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def listen(id: str) -> socket.socket:
    with _socket(id) as (listener, address):
        listener.bind(address)
        os.chmod(address, 0o600)
        listener.listen()
    return listener


def connect(id: str, timeout: float) -> socket.socket:
    with _socket(id) as (connection, address):
        connection.settimeout(timeout)
        connection.connect(address)
    return connection


@contextlib.contextmanager
def _socket(id: str) -> Iterator[tuple[socket.socket, str]]:
    """Makes a socket and the entry's address. An address is short, so a deep folder goes by descriptor."""
    path = _path(id, ".sock")
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    made = socket.socket(socket.AF_UNIX)
    try:
        yield (
            made,
            path if len(os.fsencode(path)) <= _LONGEST_ADDRESS else f"/proc/self/fd/{folder}/{id}.sock",
        )
    except OSError:
        made.close()
        raise
    finally:
        os.close(folder)


def _path(id: str, suffix: str) -> str:
    """Names an entry's file. The folder must be private, since entries hold commands that `stop` runs."""
    folder = state_folder("live")
    found = os.stat(folder)
    if found.st_uid != os.geteuid():
        raise PermissionError(0, f"{folder} is another user's")
    if found.st_mode & 0o077:
        os.chmod(folder, 0o700)
    return os.path.join(folder, id + suffix)


def birth_of(pid: int) -> list[str]:
    """Returns a process's boot, pid namespace and start time, or nothing if it has ended."""
    fields = proc.stat_fields(pid)
    if not fields or fields[3] == b"Z":
        return []
    space = ""
    with contextlib.suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    return [proc.read("sys/kernel/random/boot_id").decode().strip(), space, fields[22].decode()]


def _all() -> Iterator[RegistryEntry]:
    try:
        folder = state_folder("live")
        names = [name for name in os.listdir(folder) if name.endswith(".json")]
    except OSError:
        return
    for name in names:
        if not (entry := read(os.path.join(folder, name))):
            continue
        try:
            if entry.pid and not is_elsewhere(entry) and not is_alive(entry):
                remove(name.removesuffix(".json"))
                continue
        except (OSError, ValueError, TypeError, OverflowError):
            continue  # its pid is none
        yield entry


def is_elsewhere(entry: RegistryEntry) -> bool:
    return bool(entry.pid) and (entry.host != _host() or _is_in_another_container(entry))


def _is_in_another_container(entry: RegistryEntry) -> bool:
    own = birth_of(os.getpid())
    return entry.birth[:1] == own[:1] and entry.birth[1:2] != own[1:2]


def _host() -> str:
    return os.uname().nodename
