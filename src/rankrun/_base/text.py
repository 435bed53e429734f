"""Fits text to a screen, and cuts bytes into lines."""

from collections.abc import Sequence

STREAMS = {1: "stdout", 2: "stderr"}
_LONGEST_LINE = 1 << 20


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lays out a table, as a line for each row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def whole_lines(data: bytes) -> tuple[list[bytes], bytes]:
    """Returns the lines without their ends, and the rest. A rest that grows too long counts as a line."""
    *lines, rest = data.split(b"\n")
    return ([*lines, rest], b"") if len(rest) > _LONGEST_LINE else (lines, rest)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{seconds < 10:d}f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def amount(size: float) -> str:
    """Spells a number of bytes."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{size < 10 * scale:d}f} {unit}".replace(".0 ", " ")
    return f"{size:.0f} bytes"


def some_of(names: Sequence[str], most: int = 4) -> str:
    """Lists names for a sentence: "a, b and c", or "a, b, c, d and 7 more"."""
    shown = [name if name.isprintable() else repr(name) for name in names[:most]]
    last = f"{len(names) - most:,} more" if len(names) > most else shown.pop()
    return f"{', '.join(shown)} and {last}" if shown else last
