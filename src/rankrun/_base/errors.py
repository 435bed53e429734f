"""Defines the errors that rankrun raises for its own reasons, as opposed to a failure of the user's program.

The command prints either one without a traceback. It exits with 2 for UsageError, and 125 for StartError.
"""

import os

# The exit status of an agent that could not start, and whose last words give the cause and the cure.
AGENT_EXPLAINED = 69
OTHER_BUILD = (
    "If rankrun was just upgraded, start again. Else remove it there, and the node is sent this one."
)


class UsageError(ValueError):
    """The request cannot be carried out as given. The text names the cause and the cure."""

    option: str | None = None  # the name of the option whose value is bad, if it is that simple


class StartError(RuntimeError):
    """This machine will not let rankrun begin. The text names the cause and the cure."""


def too_many_processes(detail: str) -> str:
    """Words a refused fork or thread, which the driver, an agent and a rank can each meet."""
    return (
        f"the system refused to start another process ({detail}). "
        "Run fewer ranks, or raise the process limit (ulimit -u)."
    )


def working_folder() -> str:
    """Returns the working folder. Raises UsageError if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        raise UsageError("the working folder no longer exists. Change to another.") from None
