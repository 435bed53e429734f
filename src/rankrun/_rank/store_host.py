"""Serves the job's store from a process of its own, so that it lasts however rank 0 ends, as under torchrun.

Rank 0 forks it as soon as torch is loaded: later it would hold on to a copy of the program's model or data.
It is no child of the rank's, which the program could notice, and it ends when the agent closes a pipe.
"""

import _thread
import gc
import os
import pickle
import resource
import signal
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rankrun._base import kernel

_LONGEST_MESSAGE = 1 << 16


class StoreHost:
    """Rank 0's handle on that process."""

    def __init__(self, kind: Callable[..., Any], end_fd: int) -> None:
        """Forks the host, which will make its stores with `kind`. Raises OSError."""
        self._requests, theirs = socket.socketpair()
        for end in (self._requests, theirs):
            end.setblocking(True)  # whatever default the program has set
        # Neither a handler of the program's nor a signal to all of the job's processes may end it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with theirs, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of a fork beside other threads
                if (middle := os.fork()) == 0:
                    _detach(kind, theirs, end_fd)
            with suppress(ChildProcessError):  # the program ignores SIGCHLD
                os.waitpid(middle, 0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def serve(self, listener: socket.socket, options: dict[str, Any]) -> None:
        """Has the host make a store on this socket, and waits for that, which may take until all ranks come.

        Raises what torch raised, or OSError if the host is gone.
        """
        socket.send_fds(self._requests, [pickle.dumps(options)], [listener.fileno()])
        if not (answer := self._requests.recv(_LONGEST_MESSAGE)):
            raise ConnectionResetError
        if error := pickle.loads(answer):
            raise error


def _detach(kind: Callable[..., Any], requests: socket.socket, end_fd: int) -> NoReturn:
    """Forks the host and exits, which leaves the host to the agent."""
    try:
        os.setsid()
        if os.fork() == 0:
            gc.disable()  # the program's objects are not this process's to finalize
            kernel.set_command_line(["rankrun", "store"])
            _close_all_but(requests.fileno(), end_fd)
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with suppress(ValueError):  # it takes a descriptor for each rank of the job
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            _thread.start_new_thread(_exit_when_closed, (end_fd,))
            _serve(kind, requests, end_fd)
    finally:
        os._exit(0)


def _close_all_but(*kept: int) -> None:
    for fd in set(map(int, os.listdir("/dev/fd"))).difference(kept):
        with suppress(OSError):  # the listing's own
            os.close(fd)
    for _ in range(3):  # or a client's socket would get the number of a standard stream
        os.open(os.devnull, os.O_RDWR)


def _serve(kind: Callable[..., Any], requests: socket.socket, end_fd: int) -> None:
    """Makes a store for each request, and answers with torch's error or None."""
    stores = []
    with suppress(OSError):  # rank 0 is gone
        while (request := socket.recv_fds(requests, _LONGEST_MESSAGE, 1))[1]:
            options, error = pickle.loads(request[0]) | {"master_listen_fd": request[1][0]}, None
            try:
                waits = options.get("wait_for_workers", True)
                stores.append(kind(**options | {"world_size": None} if waits else options))
                if waits:  # it shares the first one's server, which so outlasts a time-out
                    kind(**options)
            except Exception as caught:
                error = caught
            requests.sendall(pickle.dumps(error))
    if stores:
        _exit_when_closed(end_fd)


def _exit_when_closed(end_fd: int) -> NoReturn:
    os.read(end_fd, 1)
    os._exit(0)
