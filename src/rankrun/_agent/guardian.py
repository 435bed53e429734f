"""The agent's parent, which does nothing but clean up if the agent dies. The agent does the same for it."""

import os
import signal
from collections.abc import Collection

from rankrun._agent import tree
from rankrun._agent.shims import openmp
from rankrun._base import kernel
from rankrun._base.errors import StartError, too_many_processes

# A scheduler sends these to every process of a job. The agent and the driver decide what they mean.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_DISMISSAL = signal.SIGVTALRM
_guardian = 0  # its pid


def split(agent_fds: Collection[int]) -> int:
    """Returns in a new process, the agent, with a descriptor that is readable once the guardian is gone."""
    global _guardian
    _guardian = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, exit statuses would be lost
    kernel.adopt_orphans()
    gone, alive = os.pipe()
    try:
        agent = os.fork()
    except OSError as error:
        raise StartError(too_many_processes(str(error.strerror))) from None
    if agent == 0:
        os.close(alive)
        os.setpgid(0, 0)
        kernel.adopt_orphans()
        return gone
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(_DISMISSAL, lambda *_: os._exit(0))
    for fd in agent_fds:
        os.close(fd)
    code = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    tree.kill_all()
    openmp.remove_registrations()
    os._exit(code if code >= 0 else 128 - code)


def dismiss() -> None:
    """Has the guardian end well and touch nothing. The agent goes on as an orphan."""
    if os.getppid() == _guardian:
        tree.send(_guardian, _DISMISSAL)
