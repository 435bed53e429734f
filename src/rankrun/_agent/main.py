"""Starts a guardian and its agent, connected to the driver in the way that the arguments name.

FD                     a socket to a driver on this machine
login READ WRITE       the standard streams of a remote login
dial NODE              none yet: the ticket says where the driver listens
dial NODE mpi          likewise, and the rank is to take this process's place as an MPI task
"""

import os
import sys
from typing import NoReturn

from rankrun._agent import guardian
from rankrun._agent.agent import Agent, hello_at
from rankrun._base.errors import AGENT_EXPLAINED, StartError
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop


def main(arguments: list[str]) -> NoReturn:
    try:
        _serve(arguments)
    except StartError as error:
        print(error, file=sys.stderr)
        sys.exit(AGENT_EXPLAINED)
    os._exit(0)


def _serve(arguments: list[str]) -> None:
    if arguments[0].isdigit():
        fd = int(arguments[0])
        guardian_gone = _split(fd)
        loop = Loop()
        driver, place = Channel(loop, fd), ("127.0.0.1", "lo" if sys.platform == "linux" else "lo0")
    else:
        from rankrun._agent import remote

        line = remote.reach(arguments)
        if "mpi" not in arguments:
            _leave_mpi()
        guardian_gone = _split(*line.fds)
        loop = Loop()
        driver = Channel(loop, *line.fds, tls=line.tls)
        place = remote.find_address(loop, driver, line)
    Agent(loop, driver).serve(hello_at(*place), guardian_gone)


def _split(*fds: int) -> int:
    for fd in fds:
        os.set_inheritable(fd, False)
    return guardian.split(fds)


def _leave_mpi() -> None:
    """Drops the variables of the launcher's one task here, or each rank would take itself for that task."""
    from rankrun._environ.job_variables import of_mpi_task

    for name in of_mpi_task(os.environ):
        del os.environ[name]
