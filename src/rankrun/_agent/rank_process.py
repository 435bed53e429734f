"""One rank as its agent sees it: its streams, its control socket and its end."""

import os
import signal
import socket
from collections.abc import Callable
from functools import partial

from rankrun import _kernel
from rankrun._agent import tree
from rankrun._agent.streams import Outlet
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.messages import Done, Exited, Failed, Look, Message, Release, Seen, Streams
from rankrun._wire.peer import send_descriptors

_TAIL = 64 << 10
_LAST_WORDS = 4 << 10
_ANSWER_TIME = 0.5
_DUMP_TIME = 0.3


class RankProcess:
    def __init__(
        self,
        rank: int,
        loop: Loop,
        terminals: list[int],
        report: Callable[[Message, bytes], object],
        output: Callable[[int, int, bytes], object],
    ) -> None:
        self.rank = rank
        self.pid = 0
        self.alive = False
        self.signalled_group = False
        self.outlets = [Outlet(loop, terminals[stream - 1], partial(self.wrote, stream)) for stream in (1, 2)]
        self._loop, self._report, self._output = loop, report, output
        self._control: Channel | None = None
        self._stderr = bytearray()
        self._ending = False  # it has failed or finished, and is on its way out
        self._final_code: int | None = None
        self._looking: Timer | None = None

    def connect(self, fds: list[int]) -> socket.socket:
        """For a Python rank: the other end of a control socket on which these descriptors wait."""
        ours, theirs = socket.socketpair()
        send_descriptors(ours, Streams(), fds)
        self._control = Channel(self._loop, ours.detach())
        self._control.listen(self._heard, lambda _: None)
        return theirs

    def wrote(self, stream: int, data: bytes) -> None:
        if stream == 2:
            self._stderr += data
            del self._stderr[:-_TAIL]
        self._output(self.rank, stream, data)

    def tell(self, message: Message, payload: bytes = b"") -> None:
        if self._control:
            self._control.send(message, payload, bulk=bool(payload))

    def signal(self, number: int) -> None:
        if self.alive:
            tree.send(-self.pid if number in (signal.SIGSTOP, signal.SIGCONT) else self.pid, number)

    def stop(self, number: int) -> None:
        """A Python rank is signalled alone, since its handler may need its workers to save.

        Any other may be a shell, which would not pass the signal on, so its whole group gets it.
        """
        if not self.alive:
            return
        if number == signal.SIGKILL or not self._is_python:
            tree.send(-self.pid, number)
            self.signalled_group = True
        elif not self._ending:
            self.signal(number)
        self.signal(signal.SIGCONT)

    def release(self) -> None:
        self.tell(Release(self.rank))

    def look(self, force: bool) -> None:
        if not self.alive or self._looking:
            return
        if _kernel.stat_fields(self.pid)[3:4] in ([b"T"], [b"t"]):
            self._dump("stopped", force)
        elif self._is_python:
            self.tell(Look(force))
            self._looking = self._loop.later(_ANSWER_TIME, partial(self._dump, "busy", force))
        else:
            self._seen(Seen(self.rank, "foreign", []))

    def ended(self, status: int, out_of_memory: Callable[[], bool]) -> Exited:
        """Passes on all that the rank said and printed, so that none of it follows the news of its end."""
        self.alive = False
        if self._control:
            self._control.drain()
            self._control.close()
        for outlet in self.outlets:
            outlet.drain()
        if not _kernel.LINUX:
            tree.send(-self.pid, signal.SIGTERM)  # the only way to its descendants there
        status = status if self._final_code is None else self._final_code
        if status == 0:
            return Exited(self.rank, 0, None)
        from rankrun import _stacks

        text = self._stderr.decode(errors="replace")
        words = _stacks.before_crash(text)[-_LAST_WORDS:]
        if status > 0:
            return Exited(self.rank, status, None, words)
        starved = status == -signal.SIGKILL and out_of_memory()
        return Exited(self.rank, None, -status, words, _stacks.crashed_thread(text), starved)

    def close(self) -> None:
        if self._looking:
            self._looking.cancel()
        if self._control:
            self._control.close()
        for outlet in self.outlets:
            outlet.drain()
            outlet.close()

    @property
    def _is_python(self) -> bool:
        """No longer true of a rank that has replaced itself with another program."""
        return self._control is not None and not self._control.closed

    def _heard(self, message: Message, payload: bytes) -> None:
        if isinstance(message, Seen):
            if self._looking:
                self._seen(message)
            return
        if isinstance(message, Failed | Done):
            self._ending = True
        if isinstance(message, Done):
            self._final_code = message.code
        self._report(message, payload)

    def _seen(self, seen: Seen) -> None:
        if self._looking:
            self._looking.cancel()
        self._looking = None
        self._report(seen, b"")

    def _dump(self, state: str, force: bool) -> None:
        """The dump needs no GIL, but it can crash a busy process."""
        if not (force and self.alive and self._is_python):
            return self._seen(Seen(self.rank, state, []))
        from rankrun import _stacks

        def read() -> None:
            self.outlets[1].drain()
            self._seen(Seen(self.rank, state, _stacks.main_thread(self._stderr.decode(errors="replace"))))

        self.outlets[1].drain()
        self._stderr.clear()
        os.kill(self.pid, _kernel.DUMP_SIGNAL)
        self.signal(signal.SIGCONT)
        self._looking = self._loop.later(_DUMP_TIME, read)
