"""Starts each agent through the system's ssh, and talks to it over that login's standard streams."""

import math

from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.stdio import Stdio

_OWN_FAILURE = 255  # any other status is the remote command's
# What ssh says, what that means, and the cure. The first that fits is taken.
_FAILURES = (
    ("Could not resolve hostname", "ssh does not know that name", "Check its spelling, or ~/.ssh/config."),
    (
        "Host key verification failed",
        "its host key is unknown or has changed",
        "Run `ssh {host}` once and check the key.",
    ),
    (
        "Permission denied (|Too many authentication failures",
        "it refused the login",
        "rankrun cannot ask for a password: add your key with `ssh-copy-id {host}`, or load it with ssh-add.",
    ),
    (
        "Connection refused",
        "it refused the connection",
        "Start sshd there, or give its port in ~/.ssh/config.",
    ),
    (
        "timed out|No route to host|Network is unreachable",
        "it is unreachable",
        "Check that it is up, and that `ssh {host}` works.",
    ),
    (
        "kex_exchange_identification",
        "it dropped the login",
        "If many logins pass one jump host, share a connection to it with ControlMaster.",
    ),
)


def transport(request: AgentRequest) -> Transport:
    return Stdio(request, _shell, name="ssh", failure=_failure)


def _shell(request: AgentRequest, host: str) -> list[str]:
    if host == "localhost" and not request.options.via:
        return []  # it needs no sshd, unless ssh was asked for by name
    # The first value of an option counts, so those given with --cmd win.
    seconds = math.ceil(min(request.options.node_timeout, 3600))
    return [*request.launcher, "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={seconds}", host]


def _failure(host: str, status: int | None, said: str) -> str | None:
    return login_failure(host, said) if status == _OWN_FAILURE else None


def login_failure(host: str, said: str) -> str | None:
    """Returns the cause and the cure, if ssh said that it could not log in."""
    for signs, cause, cure in _FAILURES:
        if any(sign in said for sign in signs.split("|")):
            return f"{cause}. {cure.format(host=host)}\n{said}"
    return None
