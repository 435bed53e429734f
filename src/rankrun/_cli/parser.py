"""Reads a command line. argparse can neither leave the script's words alone nor abbreviate only some flags."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._cli.flags import OWN, TORCHRUN, Flag
from rankrun._errors import UsageError
from rankrun._plan.options import Options, checked
from rankrun._wire.messages import Program

_KINDS = {"module": "module", "c": "code", "no_python": "command"}
_FLAGS = {name: flag for flag in (*OWN, *TORCHRUN) for name in (flag.name, flag.short) if name}


class Command(NamedTuple):
    options: Options
    program: Program
    values: dict[str, Any]  # of every flag that was given, by its key


def split(words: Sequence[str], more: Sequence[Flag] = ()) -> tuple[dict[str, Any], list[str]]:
    """The flags' values, and the words from the program on."""
    flags = _FLAGS | {flag.name: flag for flag in more}
    values: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        flag, text = _recognise(word, flags)
        if not flag.value and text is not None:
            raise UsageError(f"{flag.name} takes no value.")
        if flag.value and text is None:
            if not rest:
                raise UsageError(f"{flag.name} needs a value: {flag.name} {flag.value}.")
            text = rest.pop(0)
        value = True if text is None else read(flag, text)
        if flag.key in ("label", "no_label"):
            values["label"] = flag.key == "label"
        else:
            values[flag.key] = [*values.get(flag.key, ()), value] if flag.repeats else value
    return values, rest


def read(flag: Flag, text: str) -> object:
    try:
        return flag.read(text)
    except UsageError:
        raise
    except ValueError:
        what = "a number of seconds" if flag.read is float else "a whole number"
        raise UsageError(f"{flag.name} needs {what}, not {text!r}.") from None


def options_of(values: Mapping[str, Any]) -> Options:
    given = {name: values[name] for name in Options._fields if name in values}
    given["env"] = {}
    for setting in values.get("env", ()):
        name, equals, value = setting.partition("=")
        if not equals:
            raise UsageError(
                f'--env {name} has no value. Write --env {name}=VALUE, or --env {name}="${name}".'
            )
        given["env"][name] = value
    return checked(Options(**given))


def command_of(values: dict[str, Any], rest: Sequence[str], environ: Mapping[str, str]) -> Command:
    kinds = [kind for key, kind in _KINDS.items() if values.get(key)]
    if len(kinds) > 1:
        raise UsageError("-m, -c and --no-python each say what the program is. Give one of them.")
    if not rest:
        raise UsageError("name the program to run, as in: rankrun -n 4 train.py. See rankrun --help.")
    if values.get("json") and not values.get("dry_run"):
        raise UsageError("--json goes with --dry-run. A job's own result is report.json, in --log-dir.")
    return Command(
        options_of(values), Program(kinds[0] if kinds else "script", rest[0], list(rest[1:])), values
    )


def _recognise(word: str, flags: Mapping[str, Flag]) -> tuple[Flag, str | None]:
    if not word.startswith("--"):
        name, text = word[:2], word[2:].removeprefix("=") if word[2:] else None
    else:
        name, equals, after = word.partition("=")
        name, text = name.replace("_", "-"), after if equals else None
    if name in flags and (word.startswith("--") or flags[name].value or text is None):
        return flags[name], text
    matches = [flag for flag in TORCHRUN if len(name) > 2 and flag.name.startswith(name)]
    if len(matches) == 1:
        return matches[0], text
    if matches:
        raise UsageError(f"{name} could be {' or '.join(flag.name for flag in matches)}. Write it out.")
    import difflib

    near = difflib.get_close_matches(name, [known for known in flags if known != name], 1)
    cure = f"Did you mean {near[0]}?" if near else "See rankrun --help."
    raise UsageError(
        f"there is no option {word.partition('=')[0]}. {cure} The program's own go after its name."
    )
