"""Runs commands that are not written for torchrun as the ranks of a job."""

import os
from collections.abc import Mapping, Sequence

from rankrun._driver.spec import JobSpec
from rankrun._model.plan import NodeSpec, Plan
from rankrun._model.program import PreloadPlan, Program
from rankrun._model.ranks import RankSpec
from rankrun._observers.standard import standard_observers
from rankrun.compat._outer import job_variables


def plain_command(words: Sequence[str]) -> JobSpec:
    """It gets the caller's variables and none of a rank's, which a launcher or a trainer would act on."""
    outer = job_variables()

    def adapt(rank_spec: RankSpec, args: list[str], variables: dict[str, str]) -> None:
        replace(args, words[1:], variables, outer)

    program = Program("command", words[0], list(words[1:]))
    return JobSpec(program, PreloadPlan([]), standard_observers(), adapt=adapt, logs=False, stdin=True)


def replace(
    args: list[str], words: Sequence[str], variables: dict[str, str], others: Mapping[str, str]
) -> None:
    args[:] = words  # as given, so that even ${local_rank} stays text
    variables.clear()
    variables.update(others)


def one_process() -> Plan:
    """The command may reach other nodes. With no master, the engine would tie gloo to the loopback."""
    return Plan("local", "it is one command", [NodeSpec(os.uname().nodename, [0], 0)], master=("0.0.0.0", 0))
