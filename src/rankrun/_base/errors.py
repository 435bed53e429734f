"""The errors that rankrun raises for its own reasons."""

import os


class UsageError(ValueError):
    """The request cannot be carried out as given. The text names the cause and the cure."""

    option: str | None = None  # the name of the option whose value is bad, if it is that simple


class StartError(RuntimeError):
    """This machine will not let rankrun begin. The text names the cause and the cure."""


def too_many_processes(detail: str) -> str:
    return (
        f"the system refused to start another process ({detail}). "
        "Run fewer ranks, or raise the process limit (ulimit -u)."
    )


def working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UsageError("the working folder no longer exists. Change to another.") from None
