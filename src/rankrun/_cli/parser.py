"""Turns a job's command line into its options and its program.

A value comes from a flag or, failing that, from the PET_ variable that torchrun would read. `split` reads the
flags, and `command_of` adds the variables and checks the whole, so that a front door can act in between.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._cli.flags import OWN, TORCHRUN
from rankrun._cli.syntax import Flag, Syntax
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.options import OPTIONS, checked

_KINDS = {"module": "module", "c": "code", "no_python": "command"}
_NO_VARIABLE = ("logs_specs", "numa_binding", "use_env")  # torchrun reads none for these
_JOINING = ("standalone", "nnodes", "node_rank", "master_", "local_addr", "rdzv_")
# A flag overrules the variables of the keys that start so, which say the same thing in other words.
_OVERRULED_BY = {
    "n": (*_JOINING, "nproc_per_node"),
    **dict.fromkeys(("hosts", "hostfile", "via"), _JOINING),
    "standalone": _JOINING,
    **dict.fromkeys(_KINDS, (*_KINDS, "run_path")),
    "grace": ("shutdown_timeout",),
}
# With --dry-run, the settings add one for each of their flags: that flag, a line break, and its table.
_ORIGIN = Flag("--origin", "TEXT", repeats=True)


class Command(NamedTuple):
    """Holds all that a job's command line says."""

    options: Options
    program: Program
    values: dict[str, Any]  # of every flag that was given, or that a variable gives, by its key
    origins: Mapping[str, str] = {}  # for --dry-run, where each flag that was not typed came from
    words: Sequence[str] = ()  # what `split` was given, for the report


def job_syntax(more: Sequence[Flag] = ()) -> Syntax:
    """Returns the syntax of a job's command line, to which a subcommand may add `more` flags."""
    return Syntax("rankrun", exact=(*OWN, *more, _ORIGIN), abbreviated=TORCHRUN, runs_program=True)


def split(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags' values by key, and the words from the program on."""
    return job_syntax().split(words)


def options_of(values: Mapping[str, Any]) -> Options:
    """Picks the options out of the flags' values, and checks them."""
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
    """Makes a whole command of what `split` returned, with the defaults that `environ` gives."""
    implied = defaults(values, environ)
    origins = _origins(values, implied, environ) if values.get("dry_run") else {}
    values = {**implied, **values}
    if "profile" in values:  # the command has turned it into flags by now
        raise UsageError(
            "--profile is for the rankrun command. What stands in for torchrun reads no settings."
        )
    kinds = [kind for key, kind in _KINDS.items() if values.get(key) and not values.get("run_path")]
    if len(kinds) > 1:
        raise UsageError("-m, -c and --no-python each say what the program is. Give one of them.")
    need_program(rest)
    if values.get("json") and not values.get("dry_run"):
        raise UsageError("--json goes with --dry-run. A job's own result is report.json, in --log-dir.")
    _refuse_unsupported(values, environ)
    program = Program(kinds[0] if kinds else "script", rest[0], list(rest[1:]))
    python = environ.get("PYTHON_EXEC")  # torchrun starts its workers with this
    if python and program.kind != "command" and not ("python" in values or values.get("run_path")):
        if os.path.basename(python).startswith("python"):
            values["python"] = python
        else:  # a profiler or a container's wrapper, which expects the words that torchrun gives it
            program = Program("command", python, program.command_line(python)[1:])
    try:
        return Command(options_of(values), program, values, origins)
    except UsageError as error:
        if error.option in implied and (variable := f"PET_{error.option.upper()}") in environ:
            raise UsageError(f"{error} It comes from {variable}.") from None
        raise


def shown(word: str) -> str:
    """Spells `--flag=value` for people, on one line, and without the value of a variable."""
    name, _, value = word.partition("=")
    value = value.partition("=")[0] if name == "--env" else value
    return f"{name} {value if value.isprintable() else repr(value)}".strip()


def _origins(
    values: Mapping[str, Any], implied: Mapping[str, Any], environ: Mapping[str, str]
) -> dict[str, str]:
    found = dict(text.split("\n", 1) for text in values.get("origin", ()) if "\n" in text)
    for flag in TORCHRUN:
        if flag.key in implied and (name := _variable_for(flag, environ)):
            found[shown(f"{flag.name}={environ[name] if flag.metavar else ''}")] = name
    return found


def need_program(rest: Sequence[str]) -> None:
    if not rest:
        raise UsageError("name the program to run, as in: rankrun -n 4 train.py. See rankrun --help.")


def defaults(
    given: Mapping[str, Any], environ: Mapping[str, str], flags: Sequence[Flag] = TORCHRUN
) -> dict[str, Any]:
    """Returns what torchrun's variables say about the flags that were not given."""
    overruled = tuple(start for key in given for start in _OVERRULED_BY.get(key, ()))
    found: dict[str, Any] = {}
    for flag in flags:
        name = _variable_for(flag, environ)
        if name is None or flag.key in given or flag.key.startswith(overruled):
            continue
        if flag.metavar:
            found[flag.key] = flag.value_of(environ[name], name)
        elif flag._replace(read=int).value_of(environ[name], name):
            found[flag.key] = True
    return found


def _variable_for(flag: Flag, environ: Mapping[str, str]) -> str | None:
    names = [] if flag.key in _NO_VARIABLE else [f"PET_{flag.key.upper()}"]
    names += ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] * (flag.key == "shutdown_timeout")
    return next(filter(environ.get, names), None)


def _refuse_unsupported(values: Mapping[str, Any], environ: Mapping[str, str]) -> None:
    if environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        raise UsageError(
            "TORCHELASTIC_ENABLE_FILE_TIMER asks for torchrun's watchdog, which is not supported. "
            "Unset it, and use --hang-timeout or --timeout."
        )
    filters = values.get("duplicate_stdout_filters") or values.get("duplicate_stderr_filters")
    if filters and values.get("log_dir") == os.devnull:
        raise UsageError("the --duplicate-*-filters write to files. Give --log-dir a folder.")
