"""The errors that rankrun raises for its own reasons."""


class UsageError(ValueError):
    """The request cannot be carried out as given. The text names the cause and the cure."""


class StartError(RuntimeError):
    """This machine will not let rankrun begin. The text names the cause and the cure."""


def too_many_processes(detail: str) -> str:
    return (
        f"the system refused to start another process ({detail}). "
        "Run fewer ranks, or raise the process limit (ulimit -u)."
    )
