"""A local process that carries agents, or is one: what it printed, how it ended, and how to end it."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from rankrun._wire.loop import Loop

_KEPT = 8 << 10
_POLL = 0.005


class Carrier:
    def __init__(
        self,
        loop: Loop,
        argv: Sequence[str],
        *,
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._loop = loop
        self._words = bytearray()
        self._fd, theirs = os.pipe()
        try:
            # In its own session a Ctrl-C does not reach it, and it has no terminal to prompt on.
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=theirs if stdout is None else stdout,
                stderr=theirs,
                env=env,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError:
            os.close(self._fd)
            raise
        finally:
            os.close(theirs)
        os.set_blocking(self._fd, False)
        loop.on_readable(self._fd, self._read)

    def when_ended(self, seconds: float, callback: Callable[[int | None, str], object]) -> None:
        """Calls back with its exit status, or None if it outlasts the time, and with its last words."""
        status = self._process.poll()
        if status is None and seconds > 0:
            self._loop.later(_POLL, lambda: self.when_ended(seconds - _POLL, callback))
            return
        self._read()
        callback(status, self._words.decode(errors="replace").strip())

    def end(self, patience: float, first: int = signal.SIGKILL) -> None:
        """Wait for it to end by itself, then send `first`, then SIGKILL."""
        for number in (first, signal.SIGKILL, 0):
            if self._wait(patience) or not number:
                break
            os.killpg(self._process.pid, number)
            patience = 2
        self._close()

    def _wait(self, seconds: float) -> bool:
        # Popen's own timed wait sleeps in doubling steps, which a short job would notice.
        began = time.monotonic()
        while self._process.poll() is None:
            waited = time.monotonic() - began
            if waited >= seconds:
                return False
            time.sleep(0.0003 + waited / 20)
        return True

    def _read(self) -> None:
        if self._fd < 0:
            return
        try:
            data = os.read(self._fd, 64 << 10)
        except BlockingIOError:
            return
        self._words += data
        del self._words[:-_KEPT]
        if not data:
            self._close()

    def _close(self) -> None:
        if self._fd >= 0:
            self._loop.close_fd(self._fd)
            self._fd = -1
