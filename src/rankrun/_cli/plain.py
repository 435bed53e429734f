"""Makes what a job has said safe to show: it can neither steer a terminal nor hide in a page."""

import re

# Colours and cursor moves, and titles and links.
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def plain(text: str, *, keep: str = "") -> str:
    """Drops escape sequences, and spells out every other unprintable character but those to keep."""
    if text.isprintable():
        return text
    return "".join(
        one if one.isprintable() or one in keep else _spelled(one) for one in _ESCAPE.sub("", text)
    )


def _spelled(character: str) -> str:
    is_byte = "\udc80" <= character <= "\udcff"  # as Python keeps one that it cannot decode
    return f"\\x{ord(character) - 0xDC00:02x}" if is_byte else ascii(character)[1:-1]


def percent(share: float) -> str:
    return f"{100 * share:.0f}%"


def step_time(seconds: float) -> str:
    """Spells a time with three digits, where `duration` would round a step to nothing."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"
