"""Starts the agents with the mpirun of Open MPI, or of MPICH and its relatives."""

import os
import re
import subprocess
from collections.abc import Iterator

from rankrun._base.errors import StartError
from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.dial_back import DialBack, Launch, host_file
from rankrun._transport.launcher_process import did_not_start
from rankrun._transport.ssh import login_failure

_SSH_NAMES_HOST = re.compile(
    r"ssh: (?:Could not resolve hostname|connect to host) ([^\s:]+)|\S+@(\S+): Permission"
)


def transport(request: AgentRequest) -> Transport:
    cure = "Check that it can run `hostname` on these hosts."
    return DialBack(request, _launches, cure=cure, failure=_failure)


def _launches(request: AgentRequest, ticket: dict[str, str]) -> Iterator[Launch]:
    is_open_mpi, hosts = _is_open_mpi(request.launcher[0]), host_file(request, request.hosts)
    if is_open_mpi:
        # Only this mapper keeps the file's order. Left to itself, Open MPI pins a task to one core.
        flags = ["--hostfile", hosts, "--map-by", "seq", "--oversubscribe", "--bind-to", "none"]
        flags += [word for name in ticket for word in ("-x", name)]
    else:
        flags = ["-f", hosts]
    script = bootstrap.dialling_back(request.options, "$OMPI_COMM_WORLD_RANK" if is_open_mpi else "$PMI_RANK")
    count = len(request.hosts)
    argv = [*request.launcher, *flags, "-n", str(count), "-wdir", "/", "/bin/sh", "-c", script]
    yield Launch(range(count), argv, os.environ | ticket)


def _is_open_mpi(mpirun: str) -> bool:
    argv = [mpirun, "--version"]
    try:
        said = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except subprocess.TimeoutExpired:
        return False
    except OSError as error:
        raise StartError(did_not_start(mpirun, error)) from None
    return any(name in said for name in (b"Open MPI", b"OpenRTE", b"PRRTE", b"Spectrum MPI"))


def _failure(line: str) -> tuple[str, str] | None:
    """Spots a failure of ssh, after which Hydra waits for ever and Open MPI buries it under guesses."""
    if match := _SSH_NAMES_HOST.match(line):
        host = match[1] or match[2]
        if why := login_failure(host, line):
            return host, why
    return None
