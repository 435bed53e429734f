"""Fits text to a screen, and cuts bytes into lines."""

from collections.abc import Sequence

STREAMS = {1: "stdout", 2: "stderr"}
_LONGEST_LINE = 1 << 20


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def whole_lines(data: bytes) -> tuple[list[bytes], bytes]:
    """Without their ends, and what is left over. That stays bounded, since a line may never end."""
    *lines, rest = data.split(b"\n")
    return ([*lines, rest], b"") if len(rest) > _LONGEST_LINE else (lines, rest)
