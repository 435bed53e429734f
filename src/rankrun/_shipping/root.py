"""Finds a project's folder, and marks it so that a node can tell whether it sees that very folder."""

import contextlib
import os

OWN_PREFIX = ".rankrun-"  # of what rankrun keeps in a project for a while. It never travels
LEDGER = "../rankrun-ledger.json"  # of a copy, from its folder. A rankrun that runs there ships it on
_SIGNS = ((LEDGER,), (".git",), ("pyproject.toml", "setup.py"))


def project_root(cwd: str) -> str:
    """Gives the copy or git work tree around the folder, or else the package around it, or else the folder.

    The search stops below the home folder, where a repository holds an account's settings.
    """
    home, folders = os.path.realpath(os.path.expanduser("~")), [cwd]
    while not is_within(home, parent := os.path.dirname(folders[-1])):
        folders.append(parent)
    for signs in _SIGNS:
        for folder in folders:
            if any(os.path.exists(os.path.join(folder, sign)) for sign in signs):
                return folder
    return cwd


def is_within(path: str, folder: str) -> bool:
    """Says whether the path is the folder or lies below it, by their text."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def leave_mark(root: str, name: str) -> str | None:
    """Makes a new file in the project and gives its path, or None where nothing can be written.

    Equal files prove nothing: a machine that was cloned from this one has even their inodes.
    """
    for folder in (os.path.join(root, ".git"), root):  # no editor or file watcher looks into the first
        with contextlib.suppress(OSError), open(path := os.path.join(folder, OWN_PREFIX + name), "xb"):
            return path
    return None


def identity(folder: str) -> list[int]:
    """Stands in for a mark in a folder that is read-only. It is empty if there is no such folder."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # which makes NFS ask the server
    except OSError:
        return []
    status = os.fstat(fd)
    os.close(fd)
    return [status.st_ino, status.st_ctime_ns]
