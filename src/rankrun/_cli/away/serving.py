"""Carries out one errand for another machine's rankrun, which has started this one as `rankrun --serve`.

A fork runs the command. This process passes its output on in frames, and ends it if the caller goes away.
"""

import contextlib
import os
import select
import signal
from collections.abc import Callable
from functools import partial

from rankrun._base.errors import StartError, UsageError
from rankrun._base.files import write_all
from rankrun._cli import parser
from rankrun._cli.away import detach
from rankrun._cli.away.arrival import handover_id
from rankrun._cli.away.fetching import hand_in
from rankrun._cli.away.messages import GREETING, CtrlC, Errand, JobBegan, JobOver, Printed, Returned
from rankrun._cli.away.words import with_search_paths
from rankrun._cli.live import past
from rankrun._cli.live.finding import FoundJob
from rankrun._records import away, holds, registry
from rankrun._records.detached import DetachedJob
from rankrun._records.registry import RegistryEntry
from rankrun._shipping.checkout import Checkout, CheckoutProbe
from rankrun._wire.codec import Message, WireError
from rankrun._wire.frames import Decoder, frames

_BEAT_TIME = 1.0
_NEWS = 3  # beside the streams 1 and 2


def serve(dispatch: Callable[[list[str]], int]) -> int:
    """Returns in both processes: in the fork with the command's status."""
    write_all(1, GREETING)
    decoder = Decoder()
    try:
        while not (received := decoder.next()):
            if not (data := os.read(0, 1 << 16)):
                return 1
            decoder.feed(data)
    except WireError as error:
        raise StartError(f"the rankrun that started this job cannot read the request: {error}.") from None
    errand = received[0]
    assert isinstance(errand, Errand)
    pipes = {stream: os.pipe() for stream in (1, 2, _NEWS)}
    if pid := os.fork():
        for _, writer in pipes.values():
            os.close(writer)
        _Forwarder(pid, {reader: stream for stream, (reader, _) in pipes.items()}, errand, decoder).run()
        return 0
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number, fd in enumerate([nothing, pipes[1][1], pipes[2][1]]):
        os.dup2(fd, number)
        os.close(fd)
    for reader, _ in pipes.values():
        os.close(reader)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return _carry_out(errand, pipes[_NEWS][1], dispatch)


def _carry_out(errand: Errand, news: int, dispatch: Callable[[list[str]], int]) -> int:
    away.came_by += errand.came_by
    # The caller's PATH may have taken the place of the login's, which leads to sbatch and the like.
    folders = [*os.get_exec_path({**os.environ, **errand.variables}), *os.get_exec_path()]
    os.environ.update(errand.variables, PATH=os.pathsep.join(dict.fromkeys(folders)))
    if not errand.folder:
        return _act(errand, news, dispatch)
    try:
        os.chdir(errand.folder)
    except OSError as error:
        raise StartError(
            f"cannot enter {errand.folder} on {os.uname().nodename}: {error.strerror}."
        ) from None
    CheckoutProbe.given = Checkout(errand.commit, errand.dirty)
    os.environ["PWD"] = errand.folder
    slot, call = holds.slot_of(errand.folder), handover_id(errand.key)
    registry.watchers.append(partial(_tell_of_job, news, slot, call))
    if slot:
        holds.hold(slot, registry.entry_for(call, "call", "", os.getpid()))
    try:
        return _act(errand, news, dispatch)
    finally:
        if slot:
            holds.release(slot, call)


def _act(errand: Errand, news: int, dispatch: Callable[[list[str]], int]) -> int:
    if errand.action == "command":
        return dispatch(errand.words)
    if errand.action == "gather":
        return hand_in(errand.key)
    if errand.action == "attend":
        if not (job := DetachedJob(errand.key)).driver():
            raise UsageError(f"{os.uname().nodename} knows no job {errand.key}.")
        return _ended(news, job.id, detach.attend(job))
    command = parser.command_of(*parser.split(errand.words), os.environ)._replace(words=errand.words)
    if errand.action == "detach":
        return detach.detach(command, errand.key)
    status = detach.start_attended(command, errand.key, labelled=errand.terminal, one_file=errand.one_file)
    return _ended(news, errand.key, status)


def _ended(news: int, id: str, status: int) -> int:
    """Tells the caller how the job has ended, and passes its status through."""
    write_all(news, b"".join(frames(JobOver(past.describe(FoundJob(id, None))))))
    return status


def _tell_of_job(news: int, slot: str | None, call: str, entry: RegistryEntry) -> None:
    """Holds the copy for a job that will outlast this process, and tells the caller of it."""
    if entry.pid != os.getpid():
        if slot:
            holds.hold(slot, entry._replace(check=entry.check and with_search_paths(os.environ, entry.check)))
            holds.release(slot, call)  # after a cut, this process may outlast the job
        write_all(news, b"".join(frames(JobBegan(entry.id, entry.kind, entry.command))))


class _Forwarder:
    def __init__(self, pid: int, streams: dict[int, int], errand: Errand, decoder: Decoder) -> None:
        self._pid, self._streams = pid, streams
        self._to_skip = dict(enumerate(errand.seen, 1))
        self._from_caller, self._news = decoder, Decoder()

    def run(self) -> None:
        with contextlib.suppress(OSError, EOFError, WireError):
            self._obey()
            while self._streams:
                ready = select.select([0, *self._streams], [], [], _BEAT_TIME)[0]
                for fd in sorted(ready, key=lambda fd: self._streams.get(fd) != _NEWS):
                    self._take(fd, os.read(fd, 1 << 16))
                if not ready:
                    _send(Printed(1))
        if self._streams:  # the caller has gone. A job that the fork has started goes on
            os.kill(self._pid, signal.SIGTERM)
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if not self._streams:
            _send(Returned(code if code >= 0 else 128 - code))

    def _take(self, fd: int, data: bytes) -> None:
        if fd == 0:
            if not data:
                raise EOFError
            self._from_caller.feed(data)
            self._obey()
        elif not data:
            del self._streams[fd]
        elif (stream := self._streams[fd]) == _NEWS:
            self._news.feed(data)
            while received := self._news.next():
                _send(received[0])
        else:
            skipped = min(len(data), self._to_skip[stream])
            self._to_skip[stream] -= skipped
            _send(Printed(stream), data[skipped:])

    def _obey(self) -> None:
        while received := self._from_caller.next():
            if isinstance(received[0], CtrlC):
                os.kill(self._pid, signal.SIGINT)


def _send(message: Message, payload: bytes = b"") -> None:
    write_all(1, b"".join(frames(message, payload)))
