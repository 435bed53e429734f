"""Starts a guardian and its agent, connected to the driver in the way that the transport chose."""

import os
from typing import NoReturn

from rankrun._agent import guardian
from rankrun._agent.agent import Agent
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop


def main(arguments: list[str]) -> NoReturn:
    fd = int(arguments[0])
    os.set_inheritable(fd, False)
    guardian_gone = guardian.split([fd])
    loop = Loop()
    Agent(loop, Channel(loop, fd)).serve(guardian_gone)
    os._exit(0)
