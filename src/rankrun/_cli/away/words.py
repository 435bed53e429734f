"""Reads and edits a command line that is to run elsewhere, or for long."""

import sys
from collections.abc import Collection, Mapping, Sequence

from rankrun._base import kernel
from rankrun._base.hiding import without_env_values
from rankrun._cli import parser
from rankrun._cli.syntax import Syntax

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF")
_ABOUT_JOBS = ("ps", "top", "stacks", "logs", "report", "stop", "fetch")  # these need no project


def hide_env_values() -> None:
    """Cuts the values of --env from this process's command line, which ps may show to every user for days."""
    kernel.set_command_line(without_env_values(sys.orig_argv))


def with_search_paths(variables: Mapping[str, str], command: list[str]) -> list[str]:
    """Lets a command find, in a later login, the Python and the Slurm that a site's modules have provided."""
    return ["env", *(f"{name}={variables[name]}" for name in _SEARCH_PATHS if name in variables), *command]


def syntax_of(words: Sequence[str]) -> tuple[list[str], Syntax | None]:
    """Returns the subcommand, if any, and the syntax of a command that needs the project."""
    if words[0] == "submit":
        from rankrun._cli.submit.flags import SYNTAX

        return ["submit"], SYNTAX
    if words[0] in _ABOUT_JOBS:
        return [words[0]], None
    return ["doctor"] * (words[0] == "doctor"), parser.job_syntax()


def split_host(words: list[str], subcommands: Collection[str]) -> tuple[str | None, list[str]]:
    """Returns the host of --on, which may stand before a subcommand, and the other words. Help needs none."""
    subcommand, syntax = syntax_of(words)
    if not syntax:
        return None, words
    host, words, dropped = None, words[len(subcommand) :], set()
    given = syntax.scan(words)[0]
    for flag, value, index in given:
        if flag.key == "on":
            host = value
            dropped |= {index, index - 1} if words[index] == value else {index}
    kept = [*subcommand, *(word for index, word in enumerate(words) if index not in dropped)]
    if not subcommand and kept and kept[0] in subcommands:
        inner, kept = split_host(kept, subcommands)
        host = inner or host
    subcommand, syntax = syntax_of(kept or ["--help"])
    asked = syntax.split(kept[len(subcommand) :])[0].keys() if syntax else {word.lstrip("-") for word in kept}
    return host if kept and not asked & {"help", "h", "version"} else None, kept
