"""The driver's end of ps, stacks and stop. A request and its answer are each one Tell, with Beats between."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rankrun._driver import poll
from rankrun._model import stack_groups
from rankrun._observers.diagnosis.messages import Debugger, LookNative, Probed, Usage
from rankrun._records import registry
from rankrun._wire.channel import Channel
from rankrun._wire.messages import GetStack, Message, Stack, ToRank
from rankrun._wire.presence import Beat

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

_USAGE_TIME = 2.0
_SAMPLE_TIME = 0.2
_BEAT_TIME = 1.0
Answer = Callable[[object], object]


class Server:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._listener: socket.socket | None = None
        self._clients: set[Channel] = set()
        self._waiting: dict[Channel, float] = {}  # for an answer, with when each last heard anything
        self._polls: list[poll.Poll] = []
        self._closed = False
        self._doing: dict[int, str] = {}
        attempt.state_disk.do(partial(self._register, self._command()))
        attempt.state_disk.when_done(self._listen)

    def hear(self, message: Message, payload: bytes) -> None:
        if isinstance(message, Probed):
            self._doing[message.rank] = "waiting" if message.waits else ""
        elif isinstance(message, Debugger) and message.event in ("enter", "step", "leave"):
            self._doing[message.rank] = "debugger" if message.event == "enter" else ""
        self._polls = [one for one in self._polls if not one.over]
        for one in list(self._polls):
            one.hear(message)
        for client, heard in self._waiting.items():
            if time.monotonic() - heard > _BEAT_TIME:
                self._waiting[client] = time.monotonic()
                client.send(Beat(0))

    def close(self) -> None:
        for one in self._polls:
            one.cancel()
        self._closed = True
        for client in self._clients:
            client.close()
        if self._listener:
            self._attempt.loop.on_readable(self._listener.fileno(), None)
        self._attempt.state_disk.do(self._unregister)

    def _register(self, command: str) -> None:
        """On the disk's thread. The job matters more than a way to look at it."""
        attempt = self._attempt
        with contextlib.suppress(OSError):
            self._listener = registry.listen(attempt.run_id)
        with contextlib.suppress(OSError):
            registry.register(attempt.run_id, "job", command, pid=os.getpid(), log_folder=attempt.log_folder)

    def _unregister(self) -> None:
        registry.remove(self._attempt.run_id)
        if self._listener:
            self._listener.close()

    def _listen(self) -> None:
        if self._listener and not self._closed:
            self._listener.setblocking(False)
            self._attempt.loop.on_readable(self._listener.fileno(), self._accept)

    def _command(self) -> str:
        program = self._attempt.spec.program
        flag = {"module": ["-m"], "code": ["-c"]}.get(program.kind, [])
        words = sys.argv if program.kind == "entry" else [*flag, program.target, *program.args]
        return " ".join(" ".join(words).split())

    def _accept(self) -> None:
        assert self._listener
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        client = Channel(self._attempt.loop, connection.detach(), payloads=False)
        self._clients.add(client)
        client.listen(partial(self._serve, client), lambda _: self._clients.discard(client))

    def _serve(self, client: Channel, request: Message, payload: bytes) -> None:
        attempt = self._attempt
        what = request.data if isinstance(request, ToRank) else None

        def answer(data: object) -> None:
            self._waiting.pop(client, None)
            client.send(ToRank(data))

        self._waiting[client] = time.monotonic()
        if what == "ps":
            self._measure(partial(self._measure_again, answer))
        elif what in ("stacks", "native stacks"):
            question = GetStack(force=False) if what == "stacks" else LookNative()
            self._polls.append(poll.look(attempt, question, lambda seen: answer(self._places(seen))))
        elif what == "stop":
            answer("stopping")
            attempt.on_signal(signal.SIGTERM)
        elif what == "kill":
            answer("stopping")
            attempt.kill()
        else:
            answer(None)

    def _measure(self, done: Callable[[dict[int, Usage]], object]) -> None:
        if not self._closed:
            self._polls.append(poll.Poll(self._attempt, Usage(), Usage, _USAGE_TIME, done))

    def _measure_again(self, answer: Answer, first: dict[int, Usage]) -> None:
        def done(second: dict[int, Usage]) -> None:
            answer(
                [
                    self._row(rank, first.get(rank), second.get(rank))
                    for rank in range(len(self._attempt.ranks))
                ]
            )

        self._attempt.loop.later(_SAMPLE_TIME, partial(self._measure, done))

    def _row(self, rank: int, first: Usage | None, last: Usage | None) -> dict[str, Any]:
        known = self._attempt.ranks[rank]
        state = self._fate(rank) or ((last.state or "running") if last else "silent")
        if state == "sleeping":
            state = self._doing.get(rank) or state
        percent = None
        if first and last and first.clock and last.clock > first.clock:
            percent = round(
                max(0.0, 100 * (last.processor - first.processor) / (last.clock - first.clock)), 1
            )
        memory = last.memory if last and last.clock else None
        row = {"rank": rank, "host": known.host, "pid": known.pid, "state": state}
        return row | {"cpu_percent": percent, "memory_bytes": memory}

    def _fate(self, rank: int) -> str:
        known = self._attempt.ranks[rank]
        if known.finished or known.failure:
            return "finished" if known.finished else "failed"
        return "exited" if known.ended is not None else "" if known.pid else "starting"

    def _places(self, seen: list[Stack]) -> list[dict[str, Any]]:
        fates = [
            Stack(rank, fate, []) for rank in range(len(self._attempt.ranks)) if (fate := self._fate(rank))
        ]
        over = {one.rank for one in fates}
        places = stack_groups.merge([*fates, *(one for one in seen if one.rank not in over)])
        return [
            {"ranks": place.ranks, "state": place.state, "frames": [list(frame) for frame in place.frames]}
            for place in places
        ]
