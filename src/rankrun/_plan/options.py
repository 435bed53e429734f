"""Checks a job's options, so that every front door refuses a bad one in the same words."""

from rankrun._base.errors import UsageError
from rankrun._model.option_kinds import one_of
from rankrun._model.options import DECLARED, Options, flag
from rankrun._transport.table import TRANSPORTS, in_words

# The model declares the options, but lies below the transports and so cannot name them.
OPTIONS = DECLARED | {
    "via": DECLARED["via"]._replace(kind=one_of(None, *TRANSPORTS), help=in_words([*TRANSPORTS]))
}


def checked(options: Options) -> Options:
    """Returns the same options with paths and lists in their plain form. Raises UsageError for a bad one."""
    plain = {}
    for name, option in OPTIONS.items():
        try:
            plain[name] = option.kind.check(flag(name), getattr(options, name))
        except UsageError as error:
            error.option = name
            raise
    options = options._replace(**plain)
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the nodes. Give one of them.")
    if options.preload and options.cold:
        raise UsageError("--preload asks for a warm start, and --cold forbids one. Give one of them.")
    return options
