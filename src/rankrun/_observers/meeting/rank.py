"""Remembers where this rank meets the others, and says how far it has come there."""

import _thread
import os
import sys
from typing import Any

from rankrun._environ import network
from rankrun._observers.meeting.messages import AskMeeting, Meeting
from rankrun._rank import store
from rankrun._rank.link import AgentLink
from rankrun._rank.stack import module_of, outwards

_DIAL_TIME = 2.0


def serve(link: AgentLink) -> None:
    diary = _MeetingDiary(link)
    store.before_meeting.append(diary.enter)
    link.handlers[AskMeeting] = diary.answer


class _MeetingDiary:
    def __init__(self, link: AgentLink) -> None:
        self._link, self._latest = link, Meeting(link.rank)

    def enter(self, options: dict[str, Any], number: int) -> None:
        link, host, port, size = self._link, options["host_name"], options["port"], options["world_size"]
        if size < 1:  # a world that grows, as for RPC
            return
        self._latest = Meeting(
            link.rank,
            host,
            port,
            number,
            size,
            ordinal=self._latest.ordinal + 1,
            is_hasty=bool(options["timeout"]) and link.may_be_caught(options["timeout"].total_seconds()),
        )
        given = [link.variables[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")]
        if [host, str(port), str(size)] != given or number != link.rank:
            link.send(self._latest)

    def answer(self, question: AskMeeting, payload: bytes) -> None:
        meeting = self._latest._replace(is_answer=True, stage=self._stage())
        if meeting.size and meeting.stage == "store":
            _thread.start_new_thread(self._dial, (meeting,))  # looking up a name can block for long
        else:
            self._link.send(meeting)

    def _stage(self) -> str:
        frame = sys._current_frames().get(self._link.main_thread)
        if store.is_making_a_group(frame):
            return "store" if any(module_of(one) == store.__name__ for one in outwards(frame)) else "group"
        return "collective" if module_of(frame).startswith("torch.distributed.") else ""

    def _dial(self, meeting: Meeting) -> None:
        """Tries the address, since a tunnel or a container's mapping can lead from any one to any other."""
        addresses = network.resolve(meeting.host)
        is_own = any(map(network.interface_of, addresses))
        if meeting.number == 0:  # it serves here, whatever host it has named
            addresses.append(network.LOOPBACK)
        sock = next(network.connections(addresses, meeting.port, _DIAL_TIME), None)
        if sock:
            sock.close()
        self._link.send(
            meeting._replace(unanswered=not sock, is_own_address=is_own, has_children=_has_children())
        )


def _has_children() -> bool:
    """Whether it has any, or cannot tell."""
    if sys.platform != "linux":
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which reaps none
    except ChildProcessError:
        return False
    return True
