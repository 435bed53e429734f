"""Prints the commands' answers and complaints."""

import sys

WIDTH = 200


def say(text: str) -> None:
    """Prints a line that may hold arguments and file names, which need not be valid text."""
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def fail(text: str) -> int:
    print(f"rankrun: {text}", file=sys.stderr)
    return 1
