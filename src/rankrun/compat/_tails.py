"""Reads the end of a log, for an error's text."""

import os

_BLOCK = 64 << 10
_MOST = 4 << 20  # a progress bar can make one line of a whole log


def tail(path: str, count: int) -> str | None:
    """Gives the last `count` lines, or None if the file cannot be read."""
    data = b""
    try:
        with open(path, "rb") as file:
            position = file.seek(0, os.SEEK_END)
            while position and data.count(b"\n") <= count and len(data) < _MOST:
                size = min(_BLOCK, position)
                position = file.seek(position - size)
                data = file.read(size) + data
    except OSError:
        return None
    return b"\n".join(data.removesuffix(b"\n").split(b"\n")[-count:]).decode(errors="replace")
