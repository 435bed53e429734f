"""Edits a command line that is to be shown, or run elsewhere."""

import sys
from collections.abc import Sequence

from rankrun._base import kernel
from rankrun._cli.syntax import Syntax


def hide_env_values() -> None:
    """Cuts the values of --env from this process's command line, which ps may show to every user for days."""
    shown = list(sys.orig_argv)
    for index, word in enumerate(sys.orig_argv):
        if word.startswith("--env="):
            shown[index] = "=".join(word.split("=")[:2])
        elif index and sys.orig_argv[index - 1] == "--env":
            shown[index] = word.partition("=")[0]
    kernel.set_command_line(shown)


def without_on(syntax: Syntax, words: Sequence[str]) -> list[str]:
    """Leaves out --on and its value."""
    dropped = set()
    for given, host, index in syntax.scan(words)[0]:
        if given.key == "on":
            dropped |= {index, index - 1} if words[index] == host else {index}
    return [word for index, word in enumerate(words) if index not in dropped]
