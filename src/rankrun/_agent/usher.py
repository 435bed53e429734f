"""Stands in for a remote agent under --keep-warm: it passes the driver's line on to this node's kept agent.

Its arguments are those of a remote agent (see main.py), and then these:

SECONDS      for which the kept agent is to wait for the next command
SETTING      a digest of the options that it must have been started with
free | held  whether it can outlive what started it. Slurm ends a step's processes with the step's tasks,
             so there the usher that has started it stays as its parent

It relays, since a TLS session cannot move to another process. So its end, too, is the driver's to the agent.
At the end of the job it writes to descriptor 5 which agents are kept here, for _transport/keeping.py.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from rankrun._agent import guardian, kept, remote
from rankrun._base import install
from rankrun._base.errors import AGENT_EXPLAINED, StartError, too_many_processes
from rankrun._base.files import write_all
from rankrun._environ import devices, gpus
from rankrun._records import registry
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.visits import Attach, Login

_NEWS_FD = 5
_READ_SIZE = 256 << 10
_FLUSH_TIME = 2.0  # for the agent's last words, on a line that may be cut
_OF_THE_ALLOCATION = ("SLURM_JOB_ID", "SLURM_STEP_GPUS", "NVIDIA_VISIBLE_DEVICES", *gpus.LISTS)


def main(arguments: list[str]) -> NoReturn:
    *reaching, seconds, setting, tenure = arguments
    try:
        child = _serve(remote.reach(reaching), float(seconds), setting, is_held=tenure == "held")
    except StartError as error:
        print(error, file=sys.stderr)
        sys.exit(AGENT_EXPLAINED)
    with contextlib.suppress(OSError):
        os.write(_NEWS_FD, _news(is_holding=bool(child)))
    os._exit(_hold(child) if child else 0)


def _serve(line: remote.Line, seconds: float, setting: str, *, is_held: bool) -> int:
    """Returns when the job is over, with the pid of the agent's guardian if that is this process's child."""
    loop, children = Loop(), list[int]()
    address, interface = remote.find_address(loop, Channel(loop, *line.fds, tls=line.tls), line)

    def start(fd: int, family: str) -> None:
        import subprocess

        argv, none = [sys.executable, install.BOOT_FILE, "daemon", str(fd), family], subprocess.DEVNULL
        if is_held:
            process = subprocess.Popen([*argv, "held"], stdin=none, stdout=none, stderr=none, pass_fds=[fd])
            process.returncode = 0  # it is waited for by its pid
            children.append(process.pid)
        else:
            subprocess.run(argv, stdin=none, stdout=none, stderr=none, pass_fds=[fd], start_new_session=True)

    login = Login(_login_variables(), address, interface, devices.offered())
    visit = kept.KeptAgent(Attach(seconds, login), with_stdin=False)
    facts: list[object] = [setting, sys.executable, sys.version, *map(os.environ.get, _OF_THE_ALLOCATION)]
    try:
        agent = visit.connect(facts, start)
    except OSError as error:
        raise StartError(too_many_processes(str(error.strerror))) from None
    # A scheduler sends these to the agent too, which decides what they mean and must be able to say so.
    for number in (*guardian.JOB_SIGNALS, signal.SIGTSTP):
        signal.signal(number, signal.SIG_IGN)
    upward = _relay(line, agent)
    visit.wait(None)
    upward.join(_FLUSH_TIME)
    return children[0] if children else 0


def _login_variables() -> dict[str, str]:
    from rankrun._agent.envfile import login_variables

    return login_variables()


def _relay(line: remote.Line, agent: socket.socket) -> threading.Thread:
    """Copies both ways, and returns the thread that writes to the driver."""
    one_at_a_time, tls = threading.Lock(), line.tls

    def copy(source: int, target: int, convert: Callable[[bytes], bytes]) -> None:
        with contextlib.suppress(Exception):  # the line broke, or its data was changed
            while data := os.read(source, _READ_SIZE):
                with one_at_a_time:
                    data = convert(data)
                write_all(target, data)
        with contextlib.suppress(OSError):
            agent.shutdown(socket.SHUT_RDWR)

    for fd in (*line.fds, agent.fileno()):
        os.set_blocking(fd, True)
    ways = [
        (line.fds[0], agent.fileno(), tls.decrypt if tls else bytes),
        (agent.fileno(), line.fds[-1], tls.encrypt if tls else bytes),
    ]
    threads = [threading.Thread(target=copy, args=way, daemon=True) for way in ways]
    for thread in threads:
        thread.start()
    return threads[1]


def _news(*, is_holding: bool) -> bytes:
    entries = [entry for entry in registry.entries() if entry.id.startswith(kept.PREFIX) and entry.pid]
    agents = " ".join(f"{entry.pid}:{entry.birth[-1]}" for entry in entries if entry.birth)
    return f"\nrankrun-agent-left {int(is_holding)} {os.uname().nodename} {agents}\n".encode()


def _hold(child: int) -> int:
    """Waits for the kept agent's end with no connection or port open, and returns its status."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code
