"""Takes the caller's orders in a rank, reports each step, and gets out of its peers' way.

A rank that leaves a test early must not leave its peers waiting in a collective. But to disconnect costs
the teardown its collectives and the ranks their reuse, so it first waits to see whether all leave together.

    state          event                                       says            next state
    idle           RunTest or TearDown                                         running
    idle           CheckGroup                                  OrderDone       idle
    idle           Disconnect, naming this rank                Disconnecting   idle
    running        a step passes                               StepDone        running
    running        a step ends otherwise                       StepDone        at a point
    running        the order ends                              OrderDone       idle
    at a point     PointSettled: all came                                      running
    at a point     PointSettled otherwise, or a short wait     Disconnecting   disconnected
    at a point     that wait, at a skipped or xfailed subtest  AwaitingPeers   at a point, until settled
    disconnected   as when running, but it waits at no point
    any            SIGTERM                                                     stopped

A stopped rank reports nothing more, finishes its clean-up, and then dies of that signal.
"""

import _thread
import fcntl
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
from rankrun._model.faults import is_injected
from rankrun._rank import failure
from rankrun._rank.first_error import first_error
from rankrun._rank.group import start_group
from rankrun._rank.link import AgentLink
from rankrun._testing import measuring, protocol
from rankrun._testing.protocol import EXPECTED, FAILED, LOST, NOTHING, PASSED, SKIPPED, SUBTEST, TEARDOWN
from rankrun._testing.shims import process_groups
from rankrun._wire.codec import decode
from rankrun._wire.rank_messages import ToRank

# The wait at a point also lets peers finish the last collective. To disconnect at a subtest costs the
# later ones, so there it is longer.
_POINT_TIME, _SUBTEST_POINT_TIME = 0.25, 1.0
_NEWS_TIME = 0.05  # word that a peer has disconnected takes longer than the effect
_LINGER = 1.0  # gloo fails a peer that is still connecting to a rank that has gone
_IDLE_TIME = _WATCH_INTERVAL = 1.0


class Stopped(KeyboardInterrupt):
    """The job is being stopped. Test runners let this kind of exception through."""


def kind_of(error: BaseException) -> str:
    """Returns LOST if the error only shows that a peer went away, else FAILED."""
    described = failure.describe(0, error)
    return LOST if described.symptom and not described.displaced else FAILED


class Worker:
    """The rank's end of the protocol. A front end's entry function drives it, on the main thread."""

    def __init__(self, link: AgentLink) -> None:
        self.link = link
        self.cleaning_up = False  # SIGTERM lets that finish
        self._joined = self._begun = self._disconnected = self._stopped = False
        self._group: Any = None
        self._operations = 0  # of the group, before this order
        self._passed_teardown = b""
        self._meter: measuring.Meter | None = None
        self._news = threading.Condition()  # guards the next two, which the link's thread sets
        self._settled: dict[str, bool] = {}  # for each point, whether all ranks came
        self._watch: object = None  # the token of the thread that watches this order's waits
        self._to_main_thread, link.handlers[ToRank] = link.handlers[ToRank], self._on_message

    def next_order(self) -> tuple[protocol.RunTest | protocol.TearDown, bytes]:
        """Waits for an order that the front end must carry out, and deals with the others."""
        timeout: float | None = _IDLE_TIME
        while True:
            try:
                order, payload = self.link.hear(timeout)
            except Empty:
                timeout = None
                self.link.say(protocol.BetweenOrders())
                continue
            timeout = _IDLE_TIME
            match order:  # any other message came before this worker listened, and will come again
                case protocol.CheckGroup():
                    self.end(in_step=process_groups.in_step())
                case protocol.Disconnect():
                    self.disconnect()
                case protocol.RunTest() | protocol.TearDown():
                    self._begun &= not (isinstance(order, protocol.RunTest) and order.loads)
                    self._operations = process_groups.operations(self._group)
                    self._meter = measuring.Meter(order.coverage) if order.coverage else None
                    return order, payload

    def refuse(self, refusal: protocol.Refusal) -> None:
        """Says why the order cannot be carried out, and waits for the job to be stopped."""
        self.link.say(refusal)
        self.link.hold(None)

    def join(self, order: protocol.RunTest) -> bool:
        """Starts the group, the first time. Returns False if it had to refuse the test."""
        if not self._joined:
            have, need = len(visible_gpus(os.environ)), -(-order.gpus // (current().node_count or 1))
            if have < need:
                why = f"needs {need} GPUs on {os.uname().nodename}, which has {have}"
                self.refuse(protocol.CannotRun(why, skip=True))
                return False
            start_group(self.link, order.backend)
            self._joined, self._group = True, process_groups.default_group()
            self.link.linger = max(self.link.linger, _LINGER)
        return True

    def begin(self) -> None:
        """Lets the test's clock start, unless that has started with the order, as on most reused ranks."""
        if not self._begun:
            self._begun = True
            self.link.say(protocol.Begun())

    def raised(self, error: BaseException) -> bool:
        """Announces a slow report. Returns True if the error is an echo, which will not be shown."""
        self.link.say(protocol.Raising())
        self.tell_if_injected(error)
        if kind_of(error) != LOST:
            return False
        with self._news:
            echo = self._disconnected or self._news.wait_for(lambda: bool(self._watch), _NEWS_TIME)
        self.disconnect()  # others may be waiting for this rank in turn
        return echo

    def tell_if_injected(self, error: BaseException) -> None:
        if is_injected(first_error(error)):
            self.link.say(protocol.FaultRaised())

    def report(self, phase: str, point: str, kind: str, payload: bytes) -> None:
        """Reports a step. After anything but a pass it disconnects, unless all ranks come here too."""
        if self._stopped or not self.link.in_rank:
            return
        if (phase, kind) == (TEARDOWN, PASSED):
            self._passed_teardown = payload
            return
        self.link.say(protocol.StepDone(phase, point, kind), payload)
        if kind != PASSED and not self._disconnected and not self._all_come(phase, point, kind):
            self.disconnect()

    def disconnect(self) -> None:
        if not self._disconnected:
            self._disconnected = True
            self.link.say(protocol.Disconnecting())
            process_groups.close_all()

    def end(self, *, in_step: bool = False) -> None:
        """Says that the order is carried out."""
        if self._stopped:
            raise Stopped
        if self._meter:
            self.link.say(protocol.LinesMeasured(), self._meter.stop())
        intact = process_groups.default_group() is self._group
        operations = process_groups.operations(self._group) - self._operations if intact else None
        done = protocol.OrderDone(operations, in_step, _has_unread_output())
        self.link.say(done, self._passed_teardown)
        self._meter, self._passed_teardown = None, b""

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Makes SIGTERM raise Stopped, so that clean-up code runs, and end the rank afterwards."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        finally:
            if self._stopped:
                _die()
            if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _all_come(self, phase: str, point: str, kind: str) -> bool:
        wait = 0 if kind == LOST else _SUBTEST_POINT_TIME if phase == SUBTEST else _POINT_TIME
        with self._news:
            settled = self._news.wait_for(lambda: point in self._settled, wait)
        if not settled and phase == SUBTEST and kind in (SKIPPED, EXPECTED):
            # To leave a peer that is only slow would excuse the later subtests, which may fail.
            self.link.say(protocol.AwaitingPeers(point))
            with self._news:
                self._news.wait_for(lambda: point in self._settled)
        return self._settled.get(point, False)

    def _on_sigterm(self, *_: object) -> None:
        if not self.link.in_rank:  # a child that the test forked
            _die()
        self._stopped, again = True, self._stopped
        if not again and not self.cleaning_up:
            raise Stopped

    def _on_message(self, message: ToRank, payload: bytes) -> None:
        """Runs on the link's thread, which still answers while the test blocks the main one."""
        with self._news:
            match decode(message.body.encode()):
                case protocol.RunTest() | protocol.TearDown() | protocol.CheckGroup():
                    self._settled.clear()
                    self._watch = None
                    self._to_main_thread(message, payload)
                case protocol.Disconnect(ranks) if self.link.rank in ranks:
                    self._to_main_thread(message, payload)
                case protocol.PointSettled(point, all_came):
                    self._settled.setdefault(point, all_came)
                    self._news.notify()
                case protocol.WatchWaits() if not self._watch:
                    self._watch = object()
                    self._news.notify()
                    _thread.start_new_thread(self._watch_waits, (self._watch,))

    def _watch_waits(self, token: object) -> None:
        """Tells the caller, until the next order, whether the main thread stays in one and the same wait."""
        port = int(self.link.variables["MASTER_PORT"])
        before: tuple[str, object] = NOTHING, None
        while self._watch is token:
            now = process_groups.waiting_for(sys._current_frames().get(self.link.main_thread), port)
            if before[0] != NOTHING:
                self.link.say(protocol.WaitingFor(now[0] if now == before else NOTHING))
            before = now
            time.sleep(_WATCH_INTERVAL)


def _has_unread_output() -> bool:
    """Tells whether the agent may have yet to read some. Only Linux answers for a pipe's writing end."""
    try:
        return sys.platform != "linux" or any(
            any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))) for fd in (1, 2)
        )
    except OSError:
        return True


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
