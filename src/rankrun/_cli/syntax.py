"""Reads the words of a command line by a table of flags, for the command and all its subcommands.

argparse does not serve, for three reasons:
- Importing it and giving it a job's flags takes 7 ms, where a short job takes 110 ms in all.
- It abbreviates every flag or none. Only torchrun's may be abbreviated here, so that a flag that rankrun
  adds can never make a working torchrun command ambiguous.
- REMAINDER collects a script's words, but in Python 3.11 argparse still drops a `--` that follows the script,
  and refuses a word of the script's, such as `--n`, that could abbreviate two of its own flags.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError


class BadValue(Exception):
    """A flag's reader cannot take the value. The text says what it needs."""


class Flag(NamedTuple):
    name: str
    metavar: str = ""  # stands for the value in --help; a switch has none
    help: str = ""  # without it, the flag gets no row in --help
    read: Callable[[str], object] = str  # turns the word into a value, or raises BadValue
    short: str = ""
    repeats: bool = False  # it may be given again, and its values make a list
    turns_off: str = ""  # the key of the switch that this one is the opposite of

    @property
    def key(self) -> str:
        """Names the flag's entry among the values that are read."""
        return self.turns_off or self.name.lstrip("-").replace("-", "_")

    def value_of(self, text: str, variable: str = "") -> object:
        """Reads the text, which the environment's `variable` gave if one is named. Raises UsageError."""
        try:
            return self.read(text)
        except BadValue as error:
            what = str(error)
        except ValueError:
            what = "a number of seconds" if self.read is float else "a whole number"
        raise UsageError(f"{variable or self.name} needs {what}, not {text!r}.")


HELP = Flag("--help", short="-h")


class Syntax:
    """Reads command lines that have these flags, and --help.

    With `runs_program`, the first word that is no flag names a program, and all the rest are that program's.
    Otherwise flags and other words may come in any order. `--` ends the flags in both cases.
    """

    def __init__(
        self, command: str, *, exact: Sequence[Flag] = (), abbreviated: Sequence[Flag], runs_program: bool
    ) -> None:
        self._command, self._runs_program = command, runs_program
        self._abbreviated = (*abbreviated, HELP)
        flags = (*exact, *self._abbreviated)
        self._by_name = {name: flag for flag in flags for name in (flag.name, flag.short) if name}

    def split(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the flags' values by key, and the other words. Raises UsageError."""
        given, others = self.scan(words)
        values: dict[str, Any] = {}
        for flag, value, _ in given:
            values[flag.key] = [*values.get(flag.key, ()), value] if flag.repeats else value
        return values, others

    def scan(self, words: Sequence[str]) -> tuple[list[tuple[Flag, Any, int]], list[str]]:
        """Returns each flag given, with its value and the index of its last word, and the other words."""
        given, others = [], []
        left = iter(enumerate(words))
        for index, word in left:
            if word == "--":
                break
            if word == "-" or not word.startswith("-"):
                others.append(word)
                if self._runs_program:
                    break
                continue
            flag, text = self._recognise(word)
            if not flag.metavar and text is not None:
                raise UsageError(f"{flag.name} takes no value.")
            if flag.metavar and text is None:
                index, text = next(left, (index, None))
                if text is None:
                    raise UsageError(f"{flag.name} needs a value: {flag.name} {flag.metavar}.")
            given.append((flag, not flag.turns_off if text is None else flag.value_of(text), index))
        return given, others + [word for _, word in left]

    def _recognise(self, word: str) -> tuple[Flag, str | None]:
        """Returns the flag that the word names, and the value that it holds, as -n4 and --hosts=a do."""
        flags = self._by_name
        if word.startswith("--"):
            name, equals, after = word.partition("=")
            name, text = name.replace("_", "-"), after if equals else None
        else:
            name, text = word[:2], word[2:].removeprefix("=") if word[2:] else None
        if name in flags and (word.startswith("--") or text is None or _is_value(word[2:], flags[name])):
            return flags[name], text
        matches = [flag for flag in self._abbreviated if len(name) > 2 and flag.name.startswith(name)]
        if len(matches) == 1:
            return matches[0], text
        if matches:
            raise UsageError(f"{name} could be {' or '.join(flag.name for flag in matches)}. Write it out.")
        import difflib

        near = difflib.get_close_matches(name, flags, 1)
        cure = f"Did you mean {near[0]}?" if near else f"See {self._command} --help."
        note = " The program's own go after its name." if self._runs_program else ""
        raise UsageError(f"there is no option {word.partition('=')[0]}. {cure}{note}")


def _is_value(joined: str, flag: Flag) -> bool:
    """Whether what follows a short flag in one word is its value. mpirun's -np is another flag."""
    return bool(flag.metavar) and not (joined.isalpha() and flag.read is int)


def help_rows(flags: Iterable[Flag]) -> str:
    """Lays out a line of --help for each flag that has help."""
    rows = []
    for flag in flags:
        if flag.help:
            spelling = " ".join(filter(None, [flag.short and f"{flag.short},", flag.name, flag.metavar]))
            rows.append(f"  {spelling:<21} {flag.help}")
    return "\n".join(rows)
