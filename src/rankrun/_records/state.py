"""Finds the folder in which rankrun keeps a user's logs and its list of what is running."""

import contextlib
import json
import os
import stat


def state_folder(name: str) -> str:
    """Returns the named part of the state folder, which only this user can enter. Raises OSError."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folder = os.path.join(home, "rankrun", name)
    with contextlib.suppress(OSError):
        if os.path.isabs(folder):
            os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    # Containers often have no writable home. In /tmp, another user may have made the folder first.
    root = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"rankrun-{os.getuid()}")
    os.makedirs(root, 0o700, exist_ok=True)
    found = os.lstat(root)
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(0, f"{root} is not this user's private folder")
    os.makedirs(os.path.join(root, name), 0o700, exist_ok=True)
    return os.path.join(root, name)


def write_whole(path: str, data: object) -> None:
    """Writes JSON that only this user can read, and of which no reader sees half. Raises OSError."""
    draft = f"{path}.{os.getpid()}.draft"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="ascii") as file:
        json.dump(data, file)
    os.replace(draft, path)
