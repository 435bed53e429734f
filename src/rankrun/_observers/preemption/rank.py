"""Implements rankrun.preempted(), whose answer turns true at the same call on every rank.

The driver asks each rank for its count of calls, and names the call after the highest. A rank that has
answered waits at its next call until it hears that number, so none can run past it.

state      a call                                   until                        then
unpolled   takes over the signals, sends Polling    that first call              polling
polling    is false; it sends Warned if a signal    Count comes                  counted
           has come to this process
counted    waits                                    Decision comes               decided
decided    is false                                 the call that was named      heeded, and sends Heeded
heeded     is true

In any state Halt gives SIGTERM back to the program, since rankrun's own is no warning. A lone process that
rankrun did not start has no driver, so there the first call after a signal is true.
"""

import atexit
import os
import signal
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

from rankrun._base import kernel
from rankrun._observers.preemption import messages as p
from rankrun._rank.link import AgentLink


class _Calls:
    """The state, which the program's thread, the link's thread and a signal's handler share with no lock."""

    def __init__(self) -> None:
        self.calls = 0
        self.attention = True  # the next call has more to do than count
        self.listening = self.counted = self.heeded = self.halted = False
        self.warning = 0  # a signal that came to this process, and that the driver has not heard of
        self.first_true: int | None = None
        self.decisions: SimpleQueue[int] = SimpleQueue()
        self.own_handler: Any = signal.SIG_DFL  # the program's, for SIGTERM


_state = _Calls()


def preempted() -> bool:
    """Whether the job should save and stop. Call it once a step, on every rank.

    After the first call, SIGUSR1 or SIGTERM no longer ends the job at once: it makes this true, at the same
    call on every rank, and the job has its grace to save. Ranks that another launcher started cannot
    agree on a call, so there it is always false.
    """
    state = _state
    state.calls += 1
    return state.attention and _attend(state)


def serve(link: AgentLink) -> None:
    """Answers the driver, also on a rank that has not made its first call yet."""
    state = _state

    def count(*_: object) -> None:
        state.counted = state.attention = True  # first, so that a call that is not counted waits
        link.send(p.Counted(link.rank, state.calls))

    def halt(*_: object) -> None:
        state.halted = True
        if signal.getsignal(signal.SIGTERM) is not _warned:
            return  # the agent's signal does what the program has asked for
        if state.own_handler == signal.SIG_DFL:
            kernel.libc.signal(signal.SIGTERM, 0)  # Python lets only the main thread do this
        os.kill(os.getpid(), signal.SIGTERM)

    link.handlers[p.Count] = count
    link.handlers[p.Decision] = lambda decision, _: state.decisions.put(decision.call)
    link.handlers[p.Halt] = halt


def _attend(state: _Calls) -> bool:
    """Does the work of a call that has more to do than count, and returns its answer."""
    link = AgentLink.current
    if not state.listening:
        state.listening = True
        if link or int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1) == 1:
            _listen(state)
        if link:
            link.send(p.Polling(link.rank))
    state.attention = False  # before the looks below, so that whatever comes during them sets it again
    if state.warning and link:
        link.send(p.Warned(link.rank, state.warning))
        state.warning = 0
    if state.counted and state.first_true is None and link and link.in_rank:
        state.first_true = state.decisions.get()
    if not state.warning and state.first_true is None:
        return False
    state.attention = True
    if link is None or state.first_true is None:
        return link is None
    if state.calls >= state.first_true and not state.heeded:
        state.heeded = True
        link.send(p.Heeded(link.rank))
        atexit.register(_ignore_warnings)
    return state.heeded


def _ignore_warnings() -> None:
    """Ignores the signals from now on.

    Python drops its handlers as it finalizes, and this rank's copy of the signal may come only then.
    """
    for number in p.WARNINGS:
        if signal.getsignal(number) is _warned and not _state.halted:
            signal.signal(number, signal.SIG_IGN)


def _warned(number: int, frame: object) -> None:
    state = _state
    if not state.halted:
        state.warning, state.attention = number, True
    elif number == signal.SIGTERM and callable(handler := state.own_handler):
        state.own_handler = signal.SIG_IGN  # the agent sends one too
        handler(number, frame)


def _listen(state: _Calls) -> None:
    """Takes over the warning signals, since a scheduler may send them to every process of the job."""
    masks: list[Iterable[int]] = []

    def before_fork() -> None:
        masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

    def in_child() -> None:
        """Gives SIGTERM back. A pool ends its workers with it, perhaps before they have got this far."""
        if signal.getsignal(signal.SIGTERM) is _warned:
            signal.signal(signal.SIGTERM, state.own_handler)
        after_fork()

    try:
        state.own_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        for number in p.WARNINGS:
            signal.signal(number, _warned)
            signal.siginterrupt(number, False)
    except ValueError:
        return  # not the main thread; signals to rankrun itself still count
    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
