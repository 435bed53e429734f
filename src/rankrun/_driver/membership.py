"""Decides when enough nodes have come for an attempt, and when to give up. No I/O and no clock.

It serves nodes that a transport starts and nodes that join by themselves alike. Each is known by its
place, a number, and the lowest places are preferred to the spares above them.

    phase       holds while                 ends in                                          orders
    WAITING     too few are present         SHORT at the limit                               RETRY, REMIND
    LAST_CALL   enough are present          COMPLETE once no better node is awaited, or      REMIND
                                            after `last_call`, or at the limit
    FAILING     a needed node is lost       SHORT once no node is awaited, or after a moment
    COMPLETE    for good                                                                     START
    SHORT       for good                                                                     GIVE_UP
"""

import math
from collections.abc import Iterable
from enum import Enum

_FIRST_REMINDER = 5.0
_GATHER_TIME = 0.3  # hosts that fail for one reason fail at about one time
_RETRY_TIME = 2.0

MembershipPhase = Enum("MembershipPhase", "WAITING LAST_CALL FAILING COMPLETE SHORT")
Order = Enum("Order", "START GIVE_UP RETRY REMIND")


class Membership:
    """Say who has come and gone, then call `tick`. Call it again at `deadline`."""

    def __init__(
        self,
        least: int,
        most: int,
        *,
        awaited: Iterable[int],  # worth waiting for, though others may come too
        needed: Iterable[int],  # cannot be replaced
        limit: float,
        last_call: float = 0.0,
        now: float,
    ) -> None:
        self.phase = MembershipPhase.WAITING
        self.deadline = now
        self.began = now
        self._least, self._most, self._last_call = least, most, last_call
        self._present: set[int] = set()
        self._awaited, self._needed = set(awaited), set(needed)
        self._limit = now + limit
        self._phase_ends = self._retry_at = math.inf
        self._remind_at = now + _FIRST_REMINDER
        self._any_lost = self._doomed = False

    def arrive(self, place: int) -> None:
        self._present.add(place)
        self._awaited.discard(place)

    def leave(self, place: int, *, awaited: bool) -> None:
        """Notes that a place is empty. Whether that is a loss is not known yet, or does not matter."""
        self._present.discard(place)
        (self._awaited.add if awaited else self._awaited.discard)(place)

    def lose(self, place: int) -> None:
        self.leave(place, awaited=False)
        self._any_lost = True
        self._doomed |= place in self._needed

    def tick(self, now: float) -> Order | None:
        if self.phase in (MembershipPhase.COMPLETE, MembershipPhase.SHORT):
            return None
        if self._doomed:
            self._enter(MembershipPhase.FAILING, now + _GATHER_TIME)
        elif len(self._present) >= self._least and self._needed <= self._present:
            self._enter(MembershipPhase.LAST_CALL, now + self._last_call)
        else:
            self._enter(MembershipPhase.WAITING, math.inf)
        if now >= self._phase_ends or self._has_nobody_to_wait_for():
            enough = self.phase is MembershipPhase.LAST_CALL
            self.phase, self.deadline = (
                MembershipPhase.COMPLETE if enough else MembershipPhase.SHORT,
                math.inf,
            )
            return Order.START if enough else Order.GIVE_UP
        if self.phase is MembershipPhase.WAITING and self._any_lost:
            self._retry_at = min(self._retry_at, now + _RETRY_TIME)
        order = None
        if now >= self._retry_at:
            order, self._retry_at, self._any_lost = Order.RETRY, math.inf, False
        elif now >= self._remind_at:
            order, self._remind_at = Order.REMIND, self.began + 4 * (now - self.began)
        self.deadline = min(self._phase_ends, self._retry_at, self._remind_at)
        return order

    def _enter(self, phase: MembershipPhase, until: float) -> None:
        self._phase_ends = min(self._phase_ends if phase is self.phase else until, self._limit)
        self.phase = phase

    def _has_nobody_to_wait_for(self) -> bool:
        if self.phase is MembershipPhase.WAITING:
            return False
        if self.phase is MembershipPhase.LAST_CALL and self._awaited and len(self._present) >= self._most:
            best = min(self._awaited)
            return sum(place < best for place in self._present) >= self._most
        return not self._awaited
