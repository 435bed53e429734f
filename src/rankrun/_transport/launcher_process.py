"""Runs a local process that starts agents, such as ssh or srun, or that is one.

When an agent is lost, what this process printed and how it ended is all there is to explain that with.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from rankrun._base import proc
from rankrun._base.text import whole_lines
from rankrun._wire.loop import Loop

_KEPT = 8 << 10
_READ_SIZE = 64 << 10
_POLL = 0.005
_TIME_TO_END = 2.0
_TIME_TO_CANCEL = 15.0


class LauncherProcess:
    def __init__(
        self,
        loop: Loop,
        argv: Sequence[str],
        *,
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        on_line: Callable[[str], object] | None = None,
        script_log: str = "",
    ) -> None:
        self._loop, self._on_line = loop, on_line
        self.script_log = script_log  # if it is a queue's job script, the word that names its log
        self._line = b""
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
        self.pid = self._process.pid
        os.set_blocking(self._fd, False)
        loop.on_readable(self._fd, self._read)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def last_words(self) -> str:
        while self._read():
            pass
        return self._words.decode(errors="replace").strip()

    def when_ended(self, seconds: float, callback: Callable[[int | None, str], object]) -> None:
        """Calls back with its exit status, or None if it outlasts the time, and with its last words."""
        status = self.status
        if status is None and seconds > 0:
            self._loop.later(_POLL, lambda: self.when_ended(seconds - _POLL, callback))
            return
        callback(status, self.last_words())

    def signal(self, number: int) -> None:
        if self.status is None:
            os.killpg(self.pid, number)

    def let_go(self) -> None:
        """Leaves it running. A thread collects its status, if this process lasts that long."""
        import threading

        self.close()
        threading.Thread(target=self._process.wait, name="rankrun-reaper", daemon=True).start()

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.close_fd(self._fd)
            self._fd = -1

    def _read(self) -> bool:
        """Reads once, and says whether more may be waiting."""
        if self._fd < 0:
            return False
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return False
        self._words += data
        del self._words[:-_KEPT]
        if not data:
            self.close()
        elif self._on_line:
            lines, rest = whole_lines(self._line + data)
            self._line = rest[-_KEPT:]
            for line in lines:
                self._on_line(line.decode(errors="replace"))
        return len(data) == _READ_SIZE


def end_all(processes: Collection[LauncherProcess], seconds: float, first: int = signal.SIGKILL) -> None:
    """Gives them so long to end by themselves, then sends `first`, then SIGKILL."""
    if left := _wait(processes, seconds):
        sessions = _sessions({process.pid for process in left})
        for process in left:
            if not process.script_log:
                process.signal(first)
        if scripts := {process.pid: process for process in left if process.script_log}:
            _cancel(scripts, first)
        if first != signal.SIGKILL:
            for process in _wait(left, _TIME_TO_END):
                process.signal(signal.SIGKILL)
            _kill_sessions(sessions)
        _wait(left, _TIME_TO_END)
    for process in processes:
        process.last_words()
        process.close()


def _cancel(scripts: Mapping[int, LauncherProcess], number: int) -> None:
    from rankrun._agent.job_scripts import Cancellation

    logs = {pid: process.script_log for pid, process in scripts.items()}
    cancellation = Cancellation(logs, number, lambda pid: scripts[pid].signal(number))
    deadline = time.monotonic() + _TIME_TO_CANCEL
    while (left := cancellation.press()) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        print(
            f"rankrun: the queue's command for {logs[pid]} has not ended {_TIME_TO_CANCEL:g} s after it was "
            "told to cancel, and is killed. Look in the queue, and cancel its job if that is still there.",
            file=sys.stderr,
        )


def _sessions(launchers: set[int]) -> set[int]:
    """Gives theirs and their children's. MPICH starts each ssh in its own, and leaves that of a lost node."""
    found = filter(None, map(proc.stat_fields, proc.processes()))
    return launchers | {int(fields[6]) for fields in found if int(fields[4]) in launchers}


def _kill_sessions(sessions: Collection[int]) -> None:
    """Kills what is left of these sessions. Open MPI leaves the ssh of a lost node in a group of its own."""
    for pid in proc.processes():
        if (fields := proc.stat_fields(pid)) and int(fields[6]) in sessions:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _wait(processes: Collection[LauncherProcess], seconds: float) -> list[LauncherProcess]:
    """Returns those that still run. Popen's wait sleeps in doubling steps, which a short job would notice."""
    began = time.monotonic()
    while left := [process for process in processes if process.status is None]:
        waited = time.monotonic() - began
        if waited >= seconds:
            break
        time.sleep(0.0003 + waited / 20)
    return left


def did_not_start(program: str, error: OSError) -> str:
    missing = isinstance(error, FileNotFoundError | PermissionError)
    cure = "Install it, or give its path with --cmd." if missing else "Raise the limits (ulimit -a)."
    return f"{program} did not start on this machine ({error.strerror}). {cure}"


def last_lines(text: str, count: int) -> str:
    return "\n".join(_lines(text)[-count:])


def excerpt(text: str) -> str:
    """Keeps a launcher's first words, which mostly hold the cause, and its last, which hold the outcome."""
    lines = _lines(text)
    return "\n".join(lines if len(lines) <= 9 else [*lines[:5], "...", *lines[-3:]])


def _lines(text: str) -> list[str]:
    """Leaves out the blank lines and rules that launchers put around their messages."""
    return [line.rstrip() for line in text.splitlines() if line.strip("-= \t")]
