"""A rank's side of a test: takes orders, reports steps, and gets out of its peers' way."""

import _thread
import fcntl
import json
import os
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty
from typing import Any

from rankrun._environ.gpus import visible_gpus
from rankrun._environ.placement import current
from rankrun._rank import failure
from rankrun._rank.group import start_group
from rankrun._rank.link import AgentLink
from rankrun._testing import measuring
from rankrun._testing.protocol import Words
from rankrun._testing.results import EXPECTED, FAILED, LOST, PASSED, SKIPPED, SUBTEST, TEARDOWN
from rankrun._testing.shims import process_groups
from rankrun._wire.codec import decode, encode
from rankrun._wire.messages import ToRank

# If all ranks come to the same point, they stay connected, and a teardown's collectives work. The wait
# also lets peers finish the last collective. Parting at a subtest costs the later ones, so it is longer.
_MEETING_TIME, _SUBTEST_MEETING_TIME = 0.25, 1.0
_NEWS_TIME = 0.05  # word of a parting takes longer than its effect
_LINGER = 1.0  # gloo fails a peer that is still connecting to a rank that has gone
_IDLE_TIME = _STRANDED_TIME = 1.0


class Stopped(KeyboardInterrupt):
    """The job is being stopped. Test runners let this kind of exception through."""


def kind_of(error: BaseException) -> str:
    """LOST if the error only shows that a peer went away, else FAILED."""
    described = failure.describe(0, error)
    return LOST if described.symptom and not described.displaced else FAILED


class Worker:
    def __init__(self, link: AgentLink) -> None:
        self.link = link
        self.cleaning_up = False  # SIGTERM lets that finish
        self._met: dict[str, bool] = {}  # for each point, whether all ranks came to it or some never will
        self._news = threading.Condition()
        self._joined = self._begun = self._parted = self._stopped = False
        self._group: Any = None
        self._operations = 0
        self._teardown: bytes | None = None
        self._meter: measuring.Meter | None = None
        self._watching: object = None
        self._pass_on, link.handlers[ToRank] = link.handlers[ToRank], self._told

    def next_order(self) -> tuple[dict[str, Any], bytes]:
        order, payload = self._await_order()
        while order.get("check") or order.get("part"):
            self.part() if order.get("part") else self.end(in_step=process_groups.in_step())
            order, payload = self._await_order()
        self._operations = process_groups.operations(self._group)
        if order.get("coverage"):
            self._meter = measuring.Meter(order["coverage"])
        return order, payload

    def refuse(self, kind: str, why: str) -> None:
        """The test cannot run (skip or error), or the session is to end (exit). The job is then stopped."""
        self.link.say(Words(["refused", kind, why]))
        self.link.hold(None)

    def join(self, order: dict[str, Any]) -> bool:
        """Start the group, the first time. False if the test cannot run here."""
        if not self._joined:
            have, need = len(visible_gpus(os.environ)), -(-order["gpus"] // (current().node_count or 1))
            if have < need:
                self.refuse("skip", f"needs {need} GPUs on {os.uname().nodename}, which has {have}")
                return False
            start_group(self.link, order["backend"])
            self._joined, self._group = True, process_groups.default_group()
            self.link.linger = max(self.link.linger, _LINGER)
        return True

    def begin(self) -> None:
        """The first test's clock starts when all ranks have said this, and a later one's with its order."""
        if not self._begun:
            self._begun = True
            self.link.say(Words(["begun"]))

    def raised(self, error: BaseException) -> bool:
        """Comes before a slow report. True if the error only echoes a parting, and will not be shown."""
        self.link.say(Words(["raised"]))
        if kind_of(error) != LOST:
            return False
        with self._news:
            echo = self._parted or self._news.wait_for(lambda: bool(self._watching), _NEWS_TIME)
        self.part()  # others may be waiting for this rank in turn
        return echo

    def report(self, phase: str, point: str, kind: str, payload: bytes) -> None:
        """After anything but a pass, this rank parts from the others unless they all come here too."""
        if self._stopped or not self.link.in_rank:
            return
        if (phase, kind) == (TEARDOWN, PASSED):
            self._teardown = payload  # the end follows at once, and messages are much of a test's cost
            return
        self.link.say(Words(["step", phase, point, kind]), payload)
        if kind != PASSED and not self._parted and not self._meet(phase, point, kind):
            self.part()

    def part(self) -> None:
        if not self._parted:
            self._parted = True
            self.link.say(Words(["parting"]))
            process_groups.close_all()

    def end(self, **facts: Any) -> None:
        """The order is carried out."""
        if self._stopped:
            raise Stopped
        if self._meter:
            facts["coverage"], self._meter = self._meter.stop(), None
        intact = process_groups.default_group() is self._group
        facts["operations"] = process_groups.operations(self._group) - self._operations if intact else None
        facts["dynamo"] = "torch._dynamo" in sys.modules
        facts["unread"] = _has_unread_output()
        teardown, self._teardown = self._teardown, None
        self.link.say(Words(["ended", len(teardown or b"")]), (teardown or b"") + json.dumps(facts).encode())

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

    def _meet(self, phase: str, point: str, kind: str) -> bool:
        wait = 0 if kind == LOST else _SUBTEST_MEETING_TIME if phase == SUBTEST else _MEETING_TIME
        with self._news:
            settled = self._news.wait_for(lambda: point in self._met, wait)
        if not settled and phase == SUBTEST and kind in (SKIPPED, EXPECTED):
            # To part from a peer that is only slow would excuse the later subtests, which may fail.
            self.link.say(Words(["awaiting", point]))
            with self._news:
                self._news.wait_for(lambda: point in self._met)
        return self._met.get(point, False)

    def _on_sigterm(self, *_: object) -> None:
        if not self.link.in_rank:
            _die()
        self._stopped, again = True, self._stopped
        if not again and not self.cleaning_up:
            raise Stopped

    def _await_order(self) -> tuple[dict[str, Any], bytes]:
        patience: float | None = _IDLE_TIME
        while True:
            try:
                ((word, content),), payload = self.link.hear(patience)
            except Empty:
                patience = None
                self.link.say(Words(["idle"]))
            else:
                if word == "order":  # anything else came too early for _told, and will come again
                    return content, payload

    def _told(self, told: ToRank, payload: bytes) -> None:
        """On the link's thread."""
        [(word, content)] = decode(told.body.encode())
        with self._news:
            if word == "order":
                self._met.clear()
                self._watching = None
                self._pass_on(told, payload)
            elif word == "part" and self.link.rank in content:
                self._pass_on(ToRank(encode(Words(["order", {"part": True}])).decode()), b"")
            elif word in ("met", "unmet"):
                self._met.setdefault(content, word == "met")
                self._news.notify()
            elif word == "watch" and not self._watching:
                self._watching = object()
                self._news.notify()
                _thread.start_new_thread(self._watch, (self._watching,))

    def _watch(self, turn: object) -> None:
        """Some peer is out of the test. Tell whether this rank seems to wait for it."""
        port = int(self.link.variables["MASTER_PORT"])
        before: tuple[str, object] = "", None
        while self._watching is turn:
            now = process_groups.waiting_for(sys._current_frames().get(self.link.main_thread), port)
            if before[0]:
                self.link.say(Words(["stranded", now[0] if now == before else ""]))
            before = now
            time.sleep(_STRANDED_TIME)


def _has_unread_output() -> bool:
    """Only Linux answers for the writing end of a pipe."""
    try:
        return sys.platform != "linux" or any(
            any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))) for fd in (1, 2)
        )
    except OSError:
        return True


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
