"""Starts this machine's agent in a container as over a login, since Docker passes on only three streams."""

from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.stdio import Stdio


def transport(request: AgentRequest) -> Transport:
    return Stdio(request, lambda request, host: [], name="the container on", address="127.0.0.1")
