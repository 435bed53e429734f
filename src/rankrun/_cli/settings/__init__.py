"""Gives the command its defaults from [tool.rankrun] in the project's pyproject.toml.

The settings become flags in front of those that were typed, so nothing else knows of them, and a command that
is passed on, to Slurm or to another host, carries them along. Here is only what every command must do: look
whether there are any. `file` reads and checks them, and `merging` decides which of them count.
"""

import os
import re
import stat
from collections.abc import Collection

_NAME = "pyproject.toml"
# Loading a TOML parser would add to the start of every job, so it is left to files that may have the table.
_TABLE = rb"""(?m)^[\xef\xbb\xbf\xff\xfe \t\[]*["']?tool["']?\s*(\.\s*["']?rankrun\b|\]|=)"""


def applied(words: list[str], subcommands: Collection[str]) -> list[str]:
    """Returns a whole command line with the settings written out. To apply them again changes nothing."""
    files = _candidates()
    if not files and not any(
        word.startswith(("--profile", "--no-settings", "--no_settings")) for word in words
    ):
        return words
    from rankrun._cli.settings.merging import merged

    return merged(words, subcommands, files, os.environ)


def _candidates() -> dict[str, bytes]:
    """Reads the files that may have settings, from the working folder up to the top of its repository."""
    try:
        folder = os.getcwd()
    except OSError:
        return {}
    found = {}
    while True:
        path = os.path.join(folder, _NAME)
        data = _content(path)
        plain = data.replace(b"\0", b"")  # so that a file in UTF-16 is refused, and not passed over
        if b"rankrun" in plain and re.search(_TABLE, plain):
            found[path] = data
        if folder == os.path.dirname(folder) or os.path.lexists(os.path.join(folder, ".git")):
            return found
        folder = os.path.dirname(folder)


def _content(path: str) -> bytes:
    """Settings name commands to run, so a file that a stranger has left in a place like /tmp has none."""
    try:
        if not os.path.isfile(path):
            return b""
        is_foreign = os.lstat(path).st_uid not in (0, os.geteuid())
        if is_foreign and os.stat(os.path.dirname(path)).st_mode & stat.S_ISVTX:
            return b""
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
