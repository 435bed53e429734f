"""Has the rankrun on another machine carry out an errand, and calls again where a cut allows that."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from rankrun._base.errors import StartError
from rankrun._base.files import write_all
from rankrun._cli.away.messages import GREETING, CtrlC, Errand, JobBegan, JobOver, Printed, Returned
from rankrun._records import away
from rankrun._records.away import AwayJob
from rankrun._transport.launcher_process import last_lines
from rankrun._transport.ssh import login_failure
from rankrun._wire.codec import Message, WireError
from rankrun._wire.frames import Decoder, frames

_PATIENCE = 25.0  # longer than ssh is given to connect
_LONGEST_PAUSE = 30.0
_EXIT_TIME = 2.0


class Unreachable(StartError):
    """The call did not begin, or broke off. What it has started goes on."""


class Caller:
    """Makes calls to one machine, and counts the output that they have shown."""

    def __init__(
        self,
        place: str,
        route: list[str],
        *,
        show: Callable[[int, bytes], object] = write_all,
        began: Callable[[JobBegan], object] = lambda job: None,
        patience: float | None = None,
    ) -> None:
        self._place, self._route, self._show, self._began = place, route, show, began
        self._patience = patience or _PATIENCE
        self.ending: list[dict[str, Any]] | None = None  # of a job that a call has attended to its end
        self._seen = [0, 0]
        self._line: int | None = None  # to the far end, once that has its errand
        self._answered = False
        self._interrupts = 0

    def call(self, errand: Errand) -> int:
        """Returns the command's exit status. Raises Unreachable."""
        self._answered = False
        with tempfile.TemporaryFile() as complaints:
            try:
                # In a session of its own, since Ctrl-C must not end the line that is to carry it.
                login = subprocess.Popen(
                    self._route,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=complaints,
                    start_new_session=True,
                )
            except OSError as error:
                raise Unreachable(f"cannot run {self._route[0]} ({error.strerror}).") from None
            assert login.stdin and login.stdout
            try:
                errand = errand._replace(seen=self._seen)
                ending = self._converse(login.stdin.fileno(), login.stdout.fileno(), errand)
            finally:
                self._line = None
                login.stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    login.wait(_EXIT_TIME if self._answered else 0.1)
                login.kill()
                login.wait()
                login.stdout.close()
            if isinstance(ending, int):
                return ending
            complaints.seek(0)
            said = last_lines(complaints.read().decode(errors="replace"), 4)
        why = login_failure(self._place, said) or f"{ending}.\n{said}".strip()
        raise Unreachable(f"{'lost' if self._answered else 'cannot reach'} {self._place}: {why}")

    def persist(self, first: Errand, again: Callable[[], Errand | None]) -> int:
        """Calls until an errand is done. After a cut, `again` may give one that prints the same anew."""
        errand, pause, told = first, None, ""
        while True:
            try:
                return self.call(errand)
            except Unreachable as error:
                if self._interrupts or not (self._answered or pause) or not (following := again()):
                    raise
                if (cause := str(error).partition("\n")[0]) != told or self._answered:
                    told = cause
                    print(f"rankrun: {cause} The job goes on. Connecting again.", file=sys.stderr)
                errand, pause = following, 1.0 if self._answered else min(2 * (pause or 1), _LONGEST_PAUSE)
            time.sleep(pause)

    @contextlib.contextmanager
    def passing_on_interrupts(self) -> Iterator[None]:
        """Gives the far end the first two Ctrl-Cs. Another, or one with no line up, is raised here."""

        def pass_on(number: int, frame: object) -> None:
            self._interrupts += 1
            if self._line is None or self._interrupts > 2:
                raise KeyboardInterrupt
            _send(self._line, CtrlC())

        before = signal.signal(signal.SIGINT, pass_on)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _converse(self, writer: int, reader: int, errand: Errand) -> int | str:
        """Returns the status, or a clause on why there is none."""
        noise, decoder = b"", Decoder()
        while select.select([reader], [], [], self._patience)[0]:
            if not (data := os.read(reader, 1 << 16)):
                return "the connection closed" if self._answered else "rankrun did not start there"
            if not self._answered:
                noise, greeting, data = (noise[-len(GREETING) :] + data).partition(GREETING)
                if greeting:
                    _send(writer, errand)
                    self._answered, self._line = True, writer
            decoder.feed(data)
            try:
                while received := decoder.next():
                    match received[0]:
                        case Printed(stream):
                            self._show(stream, received[1])
                            self._seen[stream - 1] += len(received[1])
                        case JobBegan() as job:
                            self._began(job)
                        case JobOver(listed):
                            self.ending = [listed | {"on": self._place}]
                        case Returned(status):
                            return status
            except WireError as error:
                return f"its rankrun sent {error}"
        return f"it was silent for {self._patience:g} s"


def _send(fd: int, message: Message) -> None:
    with contextlib.suppress(BrokenPipeError):  # reading will show the end
        write_all(fd, b"".join(frames(message)))


def errand_about(job: AwayJob, words: list[str]) -> Errand:
    return Errand("command", words, job.key, [*away.came_by, job.key])
