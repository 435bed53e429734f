"""Starts the agents with the mpirun of Open MPI, or of MPICH and its relatives."""

import os
import re
import subprocess
import tempfile

from rankrun._transport.dial_back import DialBack
from rankrun._transport.remote import did_not_start
from rankrun._transport.ssh import login_failure
from rankrun._wire.secret import TICKET_VARIABLE

_SSH_NAMES_HOST = re.compile(
    r"ssh: (?:Could not resolve hostname|connect to host) ([^\s:]+)|\S+@(\S+): Permission"
)


class Mpi(DialBack):
    launcher = "mpirun"
    cure = "Check that it can run `hostname` on these hosts."

    _hostfile = ""

    def close(self) -> None:
        super().close()
        if self._hostfile:
            os.unlink(self._hostfile)

    def _submit(self) -> None:
        nodes = range(len(self._hosts))
        try:
            is_open_mpi = self._is_open_mpi()
            fd, self._hostfile = tempfile.mkstemp(prefix="rankrun-hosts-")
        except OSError as error:
            return self._lose_all(nodes, did_not_start(self._words[0], error))
        with open(fd, "w", encoding="utf-8") as file:
            file.writelines(f"{host}\n" for host in self._hosts)
        if is_open_mpi:
            # Only this mapper keeps the file's order. Left to itself, Open MPI pins a task to one core.
            flags = ["--hostfile", self._hostfile, "--map-by", "seq", "--oversubscribe", "--bind-to", "none"]
            flags += ["-x", TICKET_VARIABLE]
        else:
            flags = ["-f", self._hostfile]
        script = self._script("$OMPI_COMM_WORLD_RANK" if is_open_mpi else "$PMI_RANK")
        argv = [*self._words, *flags, "-n", str(len(nodes)), "-wdir", "/", "/bin/sh", "-c", script]
        self._carry(nodes, argv, self._with_ticket(os.environ))

    def _on_line(self, line: str) -> None:
        """When ssh fails, Hydra waits for ever, and Open MPI buries the reason under its guesses."""
        super()._on_line(line)
        if match := _SSH_NAMES_HOST.match(line):
            host = match[1] or match[2]
            nodes = [
                node for node in sorted(self._door.awaited) if self._hosts[node].rpartition("@")[2] == host
            ]
            if why := login_failure(host, line):
                self._lose_all(nodes, why)

    def _is_open_mpi(self) -> bool:
        argv = [self._words[0], "--version"]
        try:
            said = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
        except subprocess.TimeoutExpired:
            return False
        return any(name in said for name in (b"Open MPI", b"OpenRTE", b"PRRTE", b"Spectrum MPI"))
