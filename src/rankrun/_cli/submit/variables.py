"""Carries the values of --env to a batch job in its environment, which no process list shows to others."""

import os
from collections.abc import Mapping, Sequence

from rankrun._base.errors import UsageError

# sbatch passes on what starts with SLURM_ whatever --export says, and Slurm keeps it for a requeue.
_CARRIER = "SLURM_RANKRUN_ENV_"
# Slurm never clears these, so a job that is submitted from another would take them for its own.
_OF_AN_OUTER_JOB = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", _CARRIER)


def for_sbatch(given: Mapping[str, str]) -> dict[str, str]:
    """The environment to submit with."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OF_AN_OUTER_JOB)}
    return own | {carrier(name): value for name, value in given.items()}


def carrier(name: str) -> str:
    """The variable that holds the value of `--env name`."""
    return _CARRIER + name


def take(names: Sequence[str]) -> list[str]:
    """Inside the job: `NAME=VALUE` for each name. The carriers go no further."""
    try:
        return [f"{name}={os.environ.pop(carrier(name))}" for name in dict.fromkeys(names)]
    except KeyError as error:
        raise UsageError(
            f"the script holds no value for --env, and the job has no {error.args[0]}. "
            "Export that variable with the value before sbatch, or submit with rankrun submit."
        ) from None
