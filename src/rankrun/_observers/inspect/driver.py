"""Lists the job while it lasts, and answers `rankrun ps`, `top`, `stacks` and `stop` at its socket."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rankrun._driver.observing import AttemptBegan, JobEnded, JobView, Observer
from rankrun._model import stack_groups
from rankrun._model.timeline import Progressed, RankProgress
from rankrun._observers import poll
from rankrun._observers.debugger.messages import Debugger
from rankrun._observers.diagnosis.messages import Probed
from rankrun._observers.inspect.messages import GetGpuUse, GetUsage, GpuUse, Usage
from rankrun._observers.inspect.requests import Answer, AskRanks, AskStacks, AskStop, AskTop
from rankrun._records import registry
from rankrun._wire.channel import Channel
from rankrun._wire.messages import GetStack, Message, Stack
from rankrun._wire.presence import Beat
from rankrun._wire.rank_messages import Lingering

_LIST_AFTER = 0.2  # a shorter job is spared the file work
_USAGE_TIME = 2.0
_SAMPLE_TIME = 0.2  # between the two readings that give a rank's share of a processor
_BEAT_TIME = 1.0
_GPU_TIME = 3.0
_STILL_RECENT = 10.0  # a reading of `top`'s serves as the first of its next two
_NO_PROGRESS = RankProgress(None, None, None, "")

_Reply = Callable[[object], object]


class InspectServer:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._listener: socket.socket | None = None
        self._clients: set[Channel] = set()
        self._waiting: dict[Channel, float] = {}  # for an answer, with when each last heard anything
        self._doing: dict[int, str] = {}  # what a sleeping rank is known to be in
        self._progress: dict[int, RankProgress] = {}
        self._recent: tuple[float, dict[int, Usage]] | None = None
        self._attempt = 0
        self._listed = self._closed = False
        self._timer = job.loop.later(_LIST_AFTER, self._list)
        job.subscribe(
            {
                Probed: self._probed,
                Debugger: self._debugged,
                Stack: self._keep_waiting,
                Usage: self._keep_waiting,
                GpuUse: self._keep_waiting,
                Progressed: lambda news: self._progress.update(news.ranks),
                AttemptBegan: self._begin,
                JobEnded: self._close,
            }
        )
        if job.decides:
            self._stop_listening = job.subscribe({Lingering: self._watch_lingering})

    def _begin(self, attempt: AttemptBegan) -> None:
        self._doing, self._progress, self._recent, self._attempt = {}, {}, None, attempt.number

    def _watch_lingering(self, first: Lingering) -> None:
        from rankrun._observers.inspect.lingering import LingerWatcher

        self._stop_listening()
        LingerWatcher(self._job).hear(first)

    def _probed(self, probed: Probed) -> None:
        self._doing[probed.rank] = "waiting" if probed.waits else ""

    def _debugged(self, message: Debugger) -> None:
        if self._job.decides and message.event in ("enter", "step", "leave"):
            self._doing[message.rank] = "debugger" if message.event == "enter" else ""

    def _keep_waiting(self, _: object) -> None:
        """Thousands of ranks take longer to answer than a client waits in silence."""
        for client, heard in self._waiting.items():
            if time.monotonic() - heard > _BEAT_TIME:
                self._waiting[client] = time.monotonic()
                client.send(Beat(0))

    def _list(self) -> None:
        self._listed = True
        self._job.disk.do(partial(self._register, self._job.program.title()))
        self._job.disk.when_done(self._listen)

    def _close(self, _: JobEnded) -> None:
        self._closed = True
        self._timer.cancel()
        for client in self._clients:
            client.close()
        if self._listener:
            self._job.loop.on_readable(self._listener.fileno(), None)
        if self._listed:
            self._job.disk.do(self._unregister)

    def _register(self, command: str) -> None:
        """Runs on the disk's thread. The job matters more than a way to look at it."""
        job, kind = self._job, "job" if self._job.decides else "node"
        with contextlib.suppress(OSError):
            self._listener = registry.listen(job.run_id)
        with contextlib.suppress(OSError):
            registry.register(job.run_id, kind, command, pid=os.getpid(), log_folder=job.log_folder)

    def _unregister(self) -> None:
        registry.remove(self._job.run_id)
        if self._listener:
            self._listener.close()

    def _listen(self) -> None:
        if self._listener and not self._closed:
            self._listener.setblocking(False)
            self._job.loop.on_readable(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        assert self._listener
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        client = Channel(self._job.loop, connection.detach(), payloads=False)
        self._clients.add(client)
        client.listen(partial(self._serve, client), lambda _: self._clients.discard(client))

    def _serve(self, client: Channel, request: Message, payload: bytes) -> None:
        def reply(data: object) -> None:
            self._waiting.pop(client, None)
            client.send(Answer(data))

        job, self._waiting[client] = self._job, time.monotonic()
        match request:
            case AskRanks() if job.ranks:
                self._measure(partial(self._measure_again, reply))
            case AskRanks():
                reply([])
            case AskTop():
                poll.Poll(job, GetGpuUse(), GpuUse, _GPU_TIME, partial(self._measure_for_top, reply))
            case AskStacks(native):
                poll.look(job, GetStack(False, native), lambda stacks: reply(self._places(stacks)))
            case AskStop(force):
                reply(None)
                if force:
                    job.kill()
                else:
                    job.signal(signal.SIGTERM)
            case _:
                del self._waiting[client]
                client.close()

    def _measure(self, done: Callable[[dict[int, Usage]], object]) -> None:
        if not self._closed:
            poll.Poll(self._job, GetUsage(), Usage, _USAGE_TIME, done)

    def _measure_again(self, reply: _Reply, first: dict[int, Usage]) -> None:
        def done(second: dict[int, Usage]) -> None:
            reply([self._row(rank, first.get(rank), second.get(rank)) for rank in self._job.ranks])

        self._job.loop.later(_SAMPLE_TIME, partial(self._measure, done))

    def _measure_for_top(self, reply: _Reply, gpus: dict[int, GpuUse]) -> None:
        job = self._job

        def done(first: dict[int, Usage], last: dict[int, Usage]) -> None:
            self._recent = job.loop.now(), last
            rows = [
                self._row(rank, first.get(rank), last.get(rank))
                | self._progress.get(rank, _NO_PROGRESS)._asdict()
                | {"gpus": [one._asdict() for one in gpus[rank].gpus] if rank in gpus else []}
                for rank in job.ranks
            ]
            facts = {"attempt": self._attempt, "insight": job.options.insight, "decides": job.decides}
            reply(facts | {"ranks": rows, "findings": [vars(finding) for finding in job.findings]})

        def again(first: dict[int, Usage]) -> None:
            job.loop.later(_SAMPLE_TIME, partial(self._measure, partial(done, first)))

        when, recent = self._recent or (0.0, {})
        has_all = all(rank in recent or self._fate(rank) for rank in job.ranks)
        if recent and has_all and job.loop.now() - when < _STILL_RECENT:
            again(recent)
        else:
            self._measure(again)

    def _row(self, rank: int, first: Usage | None, last: Usage | None) -> dict[str, Any]:
        known = self._job.ranks[rank]
        state = self._fate(rank) or ((last.state or "running") if last else "silent")
        if state == "sleeping":
            state = self._doing.get(rank) or state
        percent = None
        if first and last and first.clock and last.clock > first.clock:
            share = (last.processor - first.processor) / (last.clock - first.clock)
            percent = round(max(0.0, 100 * share), 1)
        memory = last.memory if last and last.clock else None
        row = {"rank": rank, "host": known.host, "pid": known.pid, "state": state}
        return row | {"cpu_percent": percent, "memory_bytes": memory}

    def _fate(self, rank: int) -> str:
        known = self._job.ranks[rank]
        if known.finished or known.failure:
            return "finished" if known.finished else "failed"
        return "exited" if known.ended is not None else "" if known.pid else "starting"

    def _places(self, stacks: list[Stack]) -> list[dict[str, Any]]:
        fates = [Stack(rank, fate, []) for rank in self._job.ranks if (fate := self._fate(rank))]
        over = {one.rank for one in fates}
        places = stack_groups.merge([*fates, *(one for one in stacks if one.rank not in over)])
        return [place._asdict() for place in places]


INSPECT = Observer(
    InspectServer,
    Usage.__module__,
    agent="rankrun._observers.inspect.agent",
    rank="rankrun._observers.inspect.rank",
)
