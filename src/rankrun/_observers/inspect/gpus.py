"""Finds the use of each rank's GPUs, in an agent. One short-lived process reads NVML for all of its ranks."""

import json
import sys
from collections.abc import Callable
from functools import cache, partial

from rankrun._agent import tree
from rankrun._agent.rank_process import RankProcess
from rankrun._agent.spy import Spy
from rankrun._observers.inspect import nvml
from rankrun._observers.inspect.messages import GetGpuUse, GpuReading, GpuUse, HeldGpus
from rankrun._wire.loop import Loop

_READ_TIME = 10.0  # a node's first start of NVML can take seconds, and `top` does not wait for it
_FRESH_TIME = 1.0
_REST_TIME = 60.0  # after a failure, since readers that are stuck in the driver would pile up

_Readings = dict[str, GpuReading]


def ask(rank: RankProcess) -> None:
    if rank.is_python and not rank.ending and not tree.is_stopped(rank.program_pid):
        rank.from_rank[HeldGpus] = partial(_look_up, rank)
        rank.tell(GetGpuUse())
    else:
        _look_up(rank, HeldGpus([]))


def _look_up(rank: RankProcess, held: HeldGpus) -> None:
    def report(readings: _Readings) -> None:
        if rank.alive:
            rank.report(GpuUse(rank.rank, [readings[uuid] for uuid in held.uuids if uuid in readings]))

    if held.uuids:
        _reader_on(rank.loop).read(report)
    else:
        report({})


class _NvmlReader:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._waiting: list[Callable[[_Readings], object]] = []
        self._readings: _Readings = {}
        self._good_until = float("-inf")

    def read(self, done: Callable[[_Readings], object]) -> None:
        if self._loop.now() < self._good_until:
            done(self._readings)
            return
        self._waiting.append(done)
        if len(self._waiting) == 1:
            try:
                Spy(self._loop, [sys.executable, "-I", "-S", nvml.__file__], _READ_TIME, self._take)
            except OSError:
                self._take(b"")

    def _take(self, text: bytes) -> None:
        try:
            self._readings = {uuid: GpuReading(*fields) for uuid, fields in json.loads(text).items()}
        except ValueError:
            self._readings = {}
        self._good_until = self._loop.now() + (_FRESH_TIME if self._readings else _REST_TIME)
        while self._waiting:
            self._waiting.pop()(self._readings)


_reader_on = cache(_NvmlReader)
