"""Starts a guardian and its agent, connected to the driver in the way that the transport chose."""

import os
import sys
from typing import NoReturn

from rankrun._agent import guardian
from rankrun._agent.agent import Agent
from rankrun._version import __version__
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Hello


def main(arguments: list[str]) -> NoReturn:
    fd = int(arguments[0])
    os.set_inheritable(fd, False)
    guardian_gone = guardian.split([fd])
    loop = Loop()
    hello = Hello(__version__, os.uname().nodename, "{}.{}".format(*sys.version_info), "127.0.0.1")
    Agent(loop, Channel(loop, fd)).serve(hello, guardian_gone)
    os._exit(0)
