"""What counts as a number, in what users type and pass."""

from typing import TypeGuard


def whole_number(text: str) -> int | None:
    """The value of plain digits, or None. int() would also take signs, underscores and other scripts."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def is_seconds(value: object, *, zero: bool = False) -> bool:
    return (is_whole(value) or isinstance(value, float)) and (value > 0 or (zero and value == 0))
