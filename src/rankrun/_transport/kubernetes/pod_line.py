"""Runs a script in one pod, and keeps the line to it over as many streams of `kubectl exec` as that takes.

kubectl can exit with 0 when it is cut off, so only the keeper's last word ends a line.
"""

import os
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

from rankrun._transport.kubernetes import entry
from rankrun._transport.kubernetes.kubectl import Kubectl
from rankrun._transport.kubernetes.line import ResumableLine, Word
from rankrun._transport.launcher_process import LauncherProcess, did_not_start
from rankrun._wire.loop import Loop

_BEAT = 0.5
_LEAST_SILENCE = 5.0  # after which a stream is replaced
_LEAST_CONNECT_TIME = 15.0
_LONGEST_PAUSE = 2.0


class LineEvents(NamedTuple):
    reached: Callable[[], object]  # the keeper has answered for the first time
    broke: Callable[[str], object]  # with kubectl's words. Another stream follows, unless the line is closed
    ended: Callable[[Word], object]


class PodLine:
    def __init__(
        self,
        loop: Loop,
        kubectl: Kubectl,
        pod: list[str],
        python: str | None,
        greeting: Word,
        events: LineEvents,
        *,
        has_keeper: bool,
    ) -> None:
        """`pod` is kubectl's words for it."""
        self.reached = False
        self.last_word: Word | None = None
        self.heard = loop.now()
        self._loop, self._kubectl, self._pod, self._python = loop, kubectl, pod, python
        self._greeting: Word = greeting | {"id": os.urandom(8).hex()}
        self._events = events
        self._has_keeper, self._closed = has_keeper, False
        self._process: LauncherProcess | None = None
        self._began = self._pause = 0.0
        ours, self.socket = socket.socketpair()  # whose other end is the script's input and output
        self._line = ResumableLine(loop, ours, self._end, self._break)
        self._line.on_eof, self._line.on_heard = self.finish, self._answered
        loop.post(self._connect)
        loop.later(_BEAT, self._beat)

    def finish(self) -> None:
        """Ends the script's input."""
        self._line.end({})

    def close(self) -> None:
        self._closed = True
        self._line.close()
        self.socket.close()
        if self._process:
            self._process.signal(signal.SIGKILL)

    def _connect(self) -> None:
        if self._closed:
            return
        words, opening = entry.door(self._python, self._greeting, first=not self._has_keeper)
        try:
            self._process, fd = self._kubectl.stream(["exec", "--stdin", "--quiet", *self._pod, "--", *words])
        except OSError as error:
            return self._try_again(did_not_start(self._kubectl.words[0], error))
        self._began = self._loop.now()
        self._line.attach(fd, fd, opening)

    def _answered(self) -> None:
        self._has_keeper, self._pause, self.heard = True, 0.0, self._loop.now()
        if not self.reached:
            self.reached = True
            self._events.reached()

    def _beat(self) -> None:
        if self._closed:
            return
        self._loop.later(_BEAT, self._beat)
        self._line.beat()
        lease, now = self._greeting["lease"], self._loop.now()
        if self._line.heard is None:
            is_stuck = now - self._began > max(_LEAST_CONNECT_TIME, lease / 2)
        else:
            self.heard = self._line.heard
            is_stuck = now - self.heard > max(_LEAST_SILENCE, lease / 4)
        if is_stuck and self._line.attached:
            self._line.detach()
            self._break(0)

    def _break(self, wait: float = 0.5) -> None:
        process = self._process
        assert process

        def ended(status: int | None, said: str) -> None:
            process.signal(signal.SIGKILL)
            self._try_again(said)

        process.when_ended(wait, ended)

    def _try_again(self, said: str) -> None:
        if not self._closed and self.last_word is None:
            self._loop.later(self._pause, self._connect)
            self._pause = min(2 * self._pause + 0.2, _LONGEST_PAUSE)
            self._events.broke(said)

    def _end(self, word: Word) -> None:
        self.last_word = word
        self.finish()
        self._events.ended(word)
