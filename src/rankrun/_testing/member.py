"""A rank's side of a test: takes orders, reports steps, and gets out of its peers' way."""

import _thread
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from rankrun._environ.gpus import visible_gpus
from rankrun._environ.placement import current
from rankrun._rank import failure
from rankrun._rank.group import start_group
from rankrun._rank.link import Link
from rankrun._testing import connections, measuring
from rankrun._testing.tally import FAILED, LOST, PASSED, SUBTEST
from rankrun._wire.messages import Tell

# If all ranks come to the same point, they stay connected, and a teardown's collectives work. The wait
# also lets peers finish the last collective. Parting at a subtest costs the later ones, so it is longer.
_MEETING_TIME, _SUBTEST_MEETING_TIME = 0.25, 1.0
_LINGER = 1.0  # gloo fails a peer that is still connecting to a rank that has gone
_IDLE_TIME = _STRANDED_TIME = 1.0


class Stopped(KeyboardInterrupt):
    """The job is being stopped. Test runners let this kind of exception through."""


def kind_of(error: BaseException) -> str:
    """LOST if the error only shows that a peer went away, else FAILED."""
    described = failure.describe(0, error)
    return LOST if described.symptom and not described.displaced else FAILED


class Member:
    def __init__(self, link: Link) -> None:
        self.link = link
        first = link.hear()
        self.cleaning_up = False  # SIGTERM lets that finish
        self._orders: SimpleQueue[tuple[Any, bytes]] = SimpleQueue()
        self._met: set[str] = set()
        self._news = threading.Condition()
        self._joined = self._parted = self._stopped = False
        self._group: Any = None
        self._operations = 0
        self._meter: measuring.Meter | None = None
        self._watching: object = None
        self._orders.put((first[0][1], first[1]))
        link.handlers[Tell] = self._told

    def next_order(self) -> tuple[dict[str, Any], bytes]:
        order, payload = self._await_order()
        while order.get("check") or order.get("part"):
            self.part() if order.get("part") else self.end(in_step=connections.in_step())
            order, payload = self._await_order()
        self._operations = connections.operations(self._group)
        if order.get("coverage"):
            self._meter = measuring.Meter(order["coverage"])
        return order, payload

    def refuse(self, kind: str, why: str) -> None:
        """The test cannot run (skip or error), or the session is to end (exit). The job is then stopped."""
        self.link.say(["refused", kind, why])
        self.link.hold(None)

    def join(self, order: dict[str, Any]) -> bool:
        """Start the group, the first time. False if the test cannot run here."""
        if not self._joined:
            have, need = len(visible_gpus(os.environ)), -(-order["gpus"] // (current().node_count or 1))
            if have < need:
                self.refuse("skip", f"needs {need} GPUs on {os.uname().nodename}, which has {have}")
                return False
            start_group(self.link, order["backend"])
            self._joined, self._group = True, connections.default_group()
            self.link.linger = max(self.link.linger, _LINGER)
        return True

    def begin(self) -> None:
        """The test's clock starts when all ranks have said this."""
        self.link.say(["begun"])

    def report(self, phase: str, point: str, kind: str, payload: bytes) -> None:
        """After anything but a pass, this rank parts from the others unless they all come here too."""
        if self._stopped or not self.link.in_rank:
            return
        self.link.say(["step", phase, point, kind], payload)
        if kind != PASSED and not self._parted:
            wait = _SUBTEST_MEETING_TIME if phase == SUBTEST else _MEETING_TIME
            with self._news:
                met = self._news.wait_for(lambda: point in self._met, 0 if kind == LOST else wait)
            if not met:
                self.part()

    def part(self) -> None:
        if not self._parted:
            self._parted = True
            self.link.say(["parting"])
            connections.close_all()

    def end(self, **facts: Any) -> None:
        """The order is carried out."""
        if self._stopped:
            raise Stopped
        if self._meter:
            facts["coverage"], self._meter = self._meter.stop(), None
        intact = connections.default_group() is self._group
        facts["operations"] = connections.operations(self._group) - self._operations if intact else None
        facts["dynamo"] = "torch._dynamo" in sys.modules
        self.link.say(["ended"], json.dumps(facts).encode())

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """SIGTERM raises Stopped in here, so that clean-up code runs, and ends the rank afterwards."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        finally:
            if self._stopped:
                _die()
            if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, *_: object) -> None:
        if not self.link.in_rank:
            _die()
        self._stopped, again = True, self._stopped
        if not again and not self.cleaning_up:
            raise Stopped

    def _await_order(self) -> tuple[dict[str, Any], bytes]:
        try:
            return self._orders.get(timeout=_IDLE_TIME)
        except Empty:
            self.link.say(["idle"])
            return self._orders.get()

    def _told(self, told: Tell, payload: bytes) -> None:
        """On the link's thread."""
        word, content = told.data
        with self._news:
            if word == "order":
                self._met.clear()
                self._watching = None
                self._orders.put((content, payload))
            elif word == "part" and self.link.rank in content:
                self._orders.put(({"part": True}, b""))
            elif word == "met":
                self._met.add(content)
                self._news.notify()
            elif word == "watch" and not self._watching:
                self._watching = object()
                _thread.start_new_thread(self._watch, (self._watching,))

    def _watch(self, turn: object) -> None:
        """Some peer is out of the test. Tell whether this rank seems to wait for it."""
        before = ""
        while self._watching is turn:
            now = connections.waiting_for(sys._current_frames().get(self.link.main_thread))
            if before:
                self.link.say(["stranded", now if now == before else ""])
            before = now
            time.sleep(_STRANDED_TIME)


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
