"""Runs commands that are not written for torchrun as the ranks of a job."""

import os
from collections.abc import Sequence

from rankrun._driver.api import JobSpec, RankCommand
from rankrun._model.options import Options
from rankrun._model.plan import NodeSpec, Plan
from rankrun._model.program import Program
from rankrun._observers.standard import standard_observers
from rankrun._plan.options import checked
from rankrun.compat._outer import job_variables


def plain_command(words: Sequence[str], options: Options) -> JobSpec:
    """Describes one process. It gets none of a rank's variables, which a launcher would act on."""
    command = RankCommand(list(words[1:]), job_variables())  # as given, so that even ${local_rank} stays text
    # The command may reach other nodes. With no master, the driver would tie gloo to the loopback.
    plan = Plan("local", "it is one command", [NodeSpec(os.uname().nodename, [0], 0)], master=("0.0.0.0", 0))
    return JobSpec(
        Program("command", words[0], command.args),
        checked(options),
        plan,
        None,
        standard_observers(),
        adapt=lambda rank, usual: command,
        keep_logs=False,
        stdin=True,
    )
