"""Writes the sbatch script, and the environment that goes with it.

The values of --env may be secrets. They travel in the job's environment, which no process list shows to other
users, and the script has only their names.
"""

import os
import shlex
from collections.abc import Mapping, Sequence

from rankrun._base.errors import UsageError
from rankrun._cli.submit.request import BatchRequest
from rankrun._environ.job_variables import FROZEN
from rankrun._model.options import Options

# sbatch passes on what starts with SLURM_ whatever --export says, and Slurm keeps it for a requeue.
_CARRIER = "SLURM_RANKRUN_ENV_"
# Slurm never clears these, so a job that is submitted from another would take them for its own.
_OF_AN_OUTER_JOB = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", _CARRIER)


def script(request: BatchRequest, options: Options, cwd: str, command: Sequence[str]) -> str:
    """Returns a script that makes the request, and runs `command` in `cwd`."""
    run = f"cd {_for_bash(cwd)} && exec {' '.join(map(_for_bash, command))}"
    shield = "trap '' USR1  # or the warning would kill rankrun as it starts or exits"
    needs = [f"# Needs the value for --env in {_for_bash(_carrier(name))}." for name in options.env or ()]
    return "\n".join(["#!/bin/bash", *request.lines, "", *needs, shield, run, ""])


def environment(given: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment to run sbatch in, which carries the values that --env has given."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OF_AN_OUTER_JOB)}
    if frozen := own.pop(FROZEN, None):  # a job that submits the next one has its own snapshot on the path
        path = [entry for entry in own.pop("PYTHONPATH", "").split(os.pathsep) if entry != frozen]
        own |= {"PYTHONPATH": os.pathsep.join(path)} if any(path) else {}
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


def _for_bash(word: str) -> str:
    """Quotes a word for bash, on one line, since sbatch reads the lines too and refuses some bytes."""
    if word.isprintable():
        return shlex.quote(word)
    return (
        "$'"
        + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
        + "'"
    )
