"""Writes the sbatch script, and the environment that goes with it.

The values of --env may be secrets. They travel in the job's environment, which no process list shows to other
users, and the script has only their names.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.submit.flags import PASSED_ON
from rankrun._cli.submit.folder import outputs
from rankrun._model.options import Options
from rankrun._plan.joining import node_range

_ARRAY = re.compile(r"-a|--ar(r|ra|ray)?(=|$)")  # sbatch takes any clear abbreviation
_EXIT_TIME = 15  # for rankrun to clean up and requeue, after the ranks' grace
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
# sbatch passes on what starts with SLURM_ whatever --export says, and Slurm keeps it for a requeue.
_CARRIER = "SLURM_RANKRUN_ENV_"
# Slurm never clears these, so a job that is submitted from another would take them for its own.
_OF_AN_OUTER_JOB = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", _CARRIER)


def script(
    values: Mapping[str, Any], options: Options, name: str, cwd: str, folder: str, command: Sequence[str]
) -> str:
    """Returns a script that asks for what the flags say, and runs `command` in `cwd`."""
    extra = list(map(_split, values.get("sbatch", ())))
    array = "array" in values or bool(os.environ.get("SBATCH_ARRAY_INX"))
    array = array or any(_ARRAY.match(word) for words in extra for word in words)
    out, err = (os.path.join(folder.replace("%", "%%"), file) for file in outputs("%a" if array else ""))
    if "\\" in folder:
        raise UsageError(
            f"Slurm cannot write to a path with a backslash, as {folder} is. Give another --log-dir."
        )
    settings = {
        "job-name": name,
        **_resources(values, options),
        "cpus-per-task": values.get("cpus_per_task"),
        **{one.name[2:]: values[one.key] for one in PASSED_ON if one.key in values},
        "output": out,
        "error": err,
        "open-mode": "append",  # a requeued job keeps its earlier output
        # B: only rankrun gets it. In the ranks it would kill the workers that they have started.
        "signal": f"B:USR1@{_warning(values, options)}",
    }
    directives = [[f"--{key}={value}"] for key, value in settings.items() if value is not None]
    directives.append(["--requeue" if values["max_requeues"] else "--no-requeue"])
    directives += extra
    lines = ["#SBATCH " + " ".join(map(_for_sbatch, words)) for words in directives]
    run = f"cd {_for_bash(cwd)} && exec {' '.join(map(_for_bash, command))}"
    shield = "trap '' USR1  # or the warning would kill rankrun as it starts or exits"
    needs = [f"# Needs the value for --env in {_for_bash(_carrier(name))}." for name in options.env or ()]
    return "\n".join(["#!/bin/bash", *lines, "", *needs, shield, run, ""])


def environment(given: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment to run sbatch in, which carries the values that --env has given."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OF_AN_OUTER_JOB)}
    return own | {_carrier(name): value for name, value in given.items()}


def _carrier(name: str) -> str:
    """Names the variable that holds the value of `--env name`."""
    return _CARRIER + name


def take_variables(names: Sequence[str]) -> list[str]:
    """Returns `NAME=VALUE` for each name, inside the job, and removes the carriers from its environment."""
    try:
        return [f"{name}={os.environ.pop(_carrier(name))}" for name in dict.fromkeys(names)]
    except KeyError as error:
        raise UsageError(
            f"the script holds no value for --env, and the job has no {error.args[0]}. "
            "Export that variable with the value before sbatch, or submit with rankrun submit."
        ) from None


def _resources(values: Mapping[str, Any], options: Options) -> dict[str, object]:
    """Translates the counts of nodes, ranks and GPUs into sbatch's options. None leaves one out."""
    gpus, each = values.get("gpus"), values.get("gpus_per_node")
    if gpus and each:
        raise UsageError("--gpus counts the GPUs of all nodes, and --gpus-per-node those of each. Give one.")
    nodes: object = values.get("nodes")
    if nodes is None and options.nnodes is not None:
        least, most = node_range(options)
        nodes = most if least == most else f"{least}-{most}"
    wanted: dict[str, object] = {
        "nodes": nodes,
        "gres": f"gpu:{each}" if each else None,
        "gpus": gpus or None,
    }
    if isinstance(options.nproc_per_node, int):
        return wanted | {"ntasks": options.n, "ntasks-per-node": options.nproc_per_node}
    if options.n:
        return wanted | {"ntasks": options.n}
    if gpus:
        return wanted | {"ntasks": gpus, "gpus-per-task": 1, "gpus": None}
    return wanted | {"ntasks-per-node": each or None}


def _warning(values: Mapping[str, Any], options: Options) -> int:
    """Returns how many seconds before the time limit to be warned. Slurm may warn a minute earlier."""
    if "warn_before" in values:
        return int(values["warn_before"])
    seconds = options.grace_after_signal + _EXIT_TIME
    if (match := _TIME.fullmatch(values.get("time", ""))) and any(int(part or 0) for part in match.groups()):
        days, *given = (None if part is None else int(part) for part in match.groups())
        parts = [part for part in given if part is not None]
        units = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
        limit = (days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
        seconds = min(seconds, max(limit, 60) / 4)  # or a short job would be warned as it starts
    return round(min(seconds, 65535))


def _split(text: str) -> list[str]:
    """Splits a value of --sbatch: `--comment=a b` is one word, and `--qos high --exclusive` three."""
    try:
        words = [text] if re.fullmatch(r"--[\w-]+=(?!.* -)[^'\"].*", text, re.DOTALL) else shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--sbatch {text!r} cannot be split into words: {error}.") from None
    if not words or not words[0].startswith("-"):
        raise UsageError(f"--sbatch takes sbatch's own options, as in --sbatch=--mem=64G, not {text!r}.")
    return words


def _for_sbatch(word: str) -> str:
    """Quotes a word for an #SBATCH line, which no shell reads."""
    if not word.isprintable():
        raise UsageError(f"an sbatch option cannot hold a line break or other control character: {word!r}.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _for_bash(word: str) -> str:
    """Quotes a word for bash, on one line, since sbatch reads the lines too and refuses some bytes."""
    if word.isprintable():
        return shlex.quote(word)
    return (
        "$'"
        + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
        + "'"
    )
