"""Messages and descriptors over a local socket, for a process that may block: a template or a rank."""

import _thread
import os
import select
import socket
from collections.abc import Callable, Sequence

from rankrun._wire.codec import Message
from rankrun._wire.frames import Decoder, frames

THREAD_NAME = b"rankrun-link"  # of the thread in a rank that answers its agent
MAX_DESCRIPTORS = 200  # Linux takes 253 in one message


class Peer:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.settimeout(None)
        self._decoder = Decoder()
        self._sending = _thread.allocate_lock()
        self._descriptors: list[int] = []

    def send(self, message: Message, payload: bytes = b"") -> bool:
        """Returns False once the agent is gone, or the program has closed this descriptor."""
        try:
            for frame in frames(message, payload):
                with self._sending:
                    self._socket.sendall(frame, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            return False
        return True

    def receive(self, meanwhile: Callable[[], float | None] | None = None) -> tuple[Message, bytes] | None:
        """The next message, or None at the end of the file.

        `meanwhile` is called before each wait, and gives the most seconds until its next call, or None.
        """
        while not (received := self._decoder.next()):
            try:
                while meanwhile and (seconds := meanwhile()) is not None and not self.has_news(seconds):
                    pass
                data, fds, _, _ = socket.recv_fds(self._socket, 128 << 10, MAX_DESCRIPTORS)
            except (OSError, ValueError):  # the second is a closed socket's
                return None
            if not data:
                return None
            self._descriptors += fds
            self._decoder.feed(data)
        return received

    def has_news(self, seconds: float = 0) -> bool:
        """Whether bytes, or the end of the file, are there or come within that time."""
        waiter = select.poll()
        waiter.register(self._socket, select.POLLIN)
        return bool(waiter.poll(seconds * 1000))

    def take_descriptors(self) -> list[int]:
        """Hands over the descriptors that came with the messages received so far."""
        fds, self._descriptors = self._descriptors, []
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds

    def stop_receiving(self) -> None:
        """Gives a thread that waits in `receive` the end of the file. The other end notices nothing."""
        self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._socket.close()


def send_descriptors(sock: socket.socket, message: Message, fds: Sequence[int]) -> None:
    """Sends a message to an idle Peer, with descriptors that arrive no later than it does."""
    [frame] = frames(message)
    socket.send_fds(sock, [frame], fds)


def other_end(sock: socket.socket) -> tuple[int, int]:
    """Returns the pid and the user of the process at the other end of a local socket. Only on Linux."""
    pid, user, _ = memoryview(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return pid, user
