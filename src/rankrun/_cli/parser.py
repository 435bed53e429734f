"""Reads the words. argparse can neither leave the script's words alone nor abbreviate some flags only."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._cli.flags import OWN, TORCHRUN, BadValue, Flag
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.options import OPTIONS, checked

_KINDS = {"module": "module", "c": "code", "no_python": "command"}
_FLAGS = {name: flag for flag in (*OWN, *TORCHRUN) for name in (flag.name, flag.short) if name}
_NO_VARIABLE = ("logs_specs", "numa_binding", "use_env")
_JOINING = ("standalone", "nnodes", "node_rank", "master_", "local_addr", "rdzv_")
# The command line wins, also where it says the same thing in other words.
_OVERRULED_BY = {
    "n": (*_JOINING, "nproc_per_node"),
    **dict.fromkeys(("hosts", "hostfile", "via"), _JOINING),
    "standalone": _JOINING,
    **dict.fromkeys(_KINDS, (*_KINDS, "run_path")),
    "grace": ("shutdown_timeout",),
}


class Command(NamedTuple):
    options: Options
    program: Program
    values: dict[str, Any]  # of every flag that was given, or that a variable gives, by its key


def split(words: Sequence[str], more: Sequence[Flag] = ()) -> tuple[dict[str, Any], list[str]]:
    """The flags' values, and the words from the program on."""
    flags = _FLAGS | {name: flag for flag in more for name in (flag.name, flag.short) if name}
    values: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        flag, text = _recognise(word, flags)
        if not flag.metavar and text is not None:
            raise UsageError(f"{flag.name} takes no value.")
        if flag.metavar and text is None:
            if not rest:
                raise UsageError(f"{flag.name} needs a value: {flag.name} {flag.metavar}.")
            text = rest.pop(0)
        value = not flag.turns_off if text is None else read(flag, text)
        values[flag.key] = [*values.get(flag.key, ()), value] if flag.repeats else value
    return values, rest


def read(flag: Flag, text: str, variable: str = "") -> object:
    try:
        return flag.read(text)
    except UsageError:
        raise
    except BadValue as error:
        what = str(error)
    except ValueError:
        what = "a number of seconds" if flag.read is float else "a whole number"
    raise UsageError(f"{variable or flag.name} needs {what}, not {text!r}.")


def options_of(values: Mapping[str, Any]) -> Options:
    given = {name: values[name] for name in OPTIONS if name in values}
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
    implied = defaults(values, environ)
    values = {**implied, **values}
    kinds = [kind for key, kind in _KINDS.items() if values.get(key) and not values.get("run_path")]
    if len(kinds) > 1:
        raise UsageError("-m, -c and --no-python each say what the program is. Give one of them.")
    need_program(rest)
    if values.get("json") and not values.get("dry_run"):
        raise UsageError("--json goes with --dry-run. A job's own result is report.json, in --log-dir.")
    _refuse_unsupported(values, environ)
    program = Program(kinds[0] if kinds else "script", rest[0], list(rest[1:]))
    python = environ.get("PYTHON_EXEC")
    if python and program.kind != "command" and not ("python" in values or values.get("run_path")):
        if os.path.basename(python).startswith("python"):
            values["python"] = python
        else:  # a profiler or a container's wrapper, which expects the words that torchrun gives it
            program = Program("command", python, program.command_line(python)[1:])
    try:
        return Command(options_of(values), program, values)
    except UsageError as error:
        if error.option in implied and (variable := f"PET_{error.option.upper()}") in environ:
            raise UsageError(f"{error} It comes from {variable}.") from None
        raise


def need_program(rest: Sequence[str]) -> None:
    if not rest:
        raise UsageError("name the program to run, as in: rankrun -n 4 train.py. See rankrun --help.")


def defaults(given: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """What torchrun's variables say about the flags that were not given."""
    overruled = tuple(start for key in given for start in _OVERRULED_BY.get(key, ()))
    found: dict[str, Any] = {}
    for flag in TORCHRUN:
        names = [] if flag.key in _NO_VARIABLE else [f"PET_{flag.key.upper()}"]
        names += ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] * (flag.key == "shutdown_timeout")
        name = next(filter(environ.get, names), None)
        if name is None or flag.key in given or flag.key.startswith(overruled):
            continue
        if flag.metavar:
            found[flag.key] = read(flag, environ[name], name)
        elif read(flag._replace(read=int), environ[name], name):
            found[flag.key] = True
    return found


def _refuse_unsupported(values: Mapping[str, Any], environ: Mapping[str, str]) -> None:
    if environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        raise UsageError(
            "TORCHELASTIC_ENABLE_FILE_TIMER asks for torchrun's watchdog, which is not supported. "
            "Unset it, and use --hang-timeout or --timeout."
        )
    filters = values.get("duplicate_stdout_filters") or values.get("duplicate_stderr_filters")
    if filters and values.get("log_dir") == os.devnull:
        raise UsageError("the --duplicate-*-filters write to files. Give --log-dir a folder.")


def _recognise(word: str, flags: Mapping[str, Flag]) -> tuple[Flag, str | None]:
    if not word.startswith("--"):
        name, text = word[:2], word[2:].removeprefix("=") if word[2:] else None
    else:
        name, equals, after = word.partition("=")
        name, text = name.replace("_", "-"), after if equals else None
    if name in flags and (word.startswith("--") or flags[name].metavar or text is None):
        return flags[name], text
    matches = [flag for flag in (*TORCHRUN, flags["--help"]) if len(name) > 2 and flag.name.startswith(name)]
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
