"""Decides what counts as a number in what users type and pass, more strictly than Python does."""

from typing import TypeGuard


def whole_number(text: str) -> int | None:
    """Reads plain digits, or returns None. int() would also take signs, underscores and other scripts."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def is_whole(value: object) -> TypeGuard[int]:
    """Tells whether the value is an integer. True and False do not count."""
    return isinstance(value, int) and not isinstance(value, bool)


def is_seconds(value: object, *, zero: bool = False) -> bool:
    """Tells whether the value is a number above 0, or with `zero` also 0. NaN is neither."""
    return (is_whole(value) or isinstance(value, float)) and (value > 0 or (zero and value == 0))
