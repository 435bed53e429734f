"""Runs kubectl on a loop, and ends whatever of it is left."""

import os
import socket
import tempfile
from collections.abc import Callable, Sequence

from rankrun._transport.launcher_process import LauncherProcess, did_not_start, end_all
from rankrun._wire.loop import Loop

_EXIT_TIME = 2.0

# Takes the exit status, the output that `on_line` has not had, and the errors.
Done = Callable[[int | None, bytes, str], object]


class Kubectl:
    def __init__(self, loop: Loop, words: Sequence[str]) -> None:
        self.words = list(words)
        self._loop = loop
        self._processes: list[LauncherProcess] = []
        self._fds: set[int] = set()

    def stream(self, arguments: Sequence[str]) -> tuple[LauncherProcess, int]:
        """Starts it with one socket as its input and output, and gives away the other. Raises OSError."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return self._start(arguments, theirs.fileno(), theirs.fileno()), ours.detach()

    def call(
        self,
        arguments: Sequence[str],
        done: Done,
        *,
        text: bytes = b"",
        on_line: Callable[[bytes], object] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        output = bytearray()

        def read() -> None:
            data = os.read(fd, 256 << 10)
            output.extend(data)
            if not data:
                self._fds.remove(fd)
                self._loop.close_fd(fd)
                process.when_ended(_EXIT_TIME, lambda status, said: done(status, bytes(output), said))
            elif on_line:
                *lines, output[:] = output.split(b"\n")
                for line in lines:
                    on_line(bytes(line))

        try:
            ours, theirs = socket.socketpair()
            with ours, theirs, tempfile.TemporaryFile() as source:
                source.write(text)
                source.seek(0)
                process = self._start(arguments, source.fileno(), theirs.fileno(), pass_fds)
                fd = ours.detach()
        except OSError as error:
            said = did_not_start(self.words[0], error)
            return self._loop.post(lambda: done(127, b"", said))
        self._fds.add(fd)
        self._loop.on_readable(fd, read)

    def close(self) -> None:
        end_all(self._processes, 0)
        while self._fds:
            self._loop.close_fd(self._fds.pop())

    def _start(
        self, arguments: Sequence[str], stdin: int, stdout: int, pass_fds: Sequence[int] = ()
    ) -> LauncherProcess:
        for ended in [one for one in self._processes if one.status is not None]:
            ended.last_words()
            ended.close()
            self._processes.remove(ended)
        argv = [*self.words, *arguments]
        process = LauncherProcess(self._loop, argv, stdin=stdin, stdout=stdout, pass_fds=pass_fds)
        self._processes.append(process)
        return process
