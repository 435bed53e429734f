"""Runs commands that are not written for torchrun as the ranks of a job."""

import os
from collections.abc import Mapping, Sequence

from rankrun._driver.spec import Work
from rankrun._model.plan import Node, Plan
from rankrun._model.program import Program, Warmth
from rankrun._model.ranks import Seat
from rankrun.compat._outer import job_variables


def plain_command(words: Sequence[str]) -> Work:
    """It gets the caller's variables and none of a rank's, which a launcher or a trainer would act on."""
    outer = job_variables()

    def adapt(seat: Seat, args: list[str], variables: dict[str, str]) -> None:
        replace(args, words[1:], variables, outer)

    program = Program("command", words[0], list(words[1:]))
    return Work(program, Warmth([]), adapt=adapt, logs=False, stdin=True)


def replace(
    args: list[str], words: Sequence[str], variables: dict[str, str], others: Mapping[str, str]
) -> None:
    args[:] = words  # as given, so that even ${local_rank} stays text
    variables.clear()
    variables.update(others)


def one_process() -> Plan:
    """The command may reach other nodes. With no master, the engine would tie gloo to the loopback."""
    return Plan("local", "it is one command", [Node(os.uname().nodename, [0], 0)], master=("0.0.0.0", 0))
