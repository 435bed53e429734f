"""Links a Python behind a wrapper to its agent, for as long as that Python runs.

The program keeps its streams, its store and Python's own exit, and is never held back. The wrapper may ignore
its failure or run it again, so the agent decides later what its last words mean.
"""

import faulthandler
import os
import socket
import threading
from collections.abc import Callable
from importlib import import_module

from rankrun._rank import versions
from rankrun._rank.exit import groups, lingering, unwinding
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import older_gloo, python_exit, python_workers
from rankrun._rank.stack import stack_of
from rankrun._wire import wrapped
from rankrun._wire.peer import Peer, other_end
from rankrun._wire.rank_messages import Done, RunProgram

_ANSWER_TIME = 10.0


class Visit:
    def __init__(self, address: str, rank: int, uncaught_error: Callable[[], BaseException | None]) -> None:
        self._address, self._rank, self._uncaught_error = address, rank, uncaught_error
        self._linked: tuple[AgentLink, Peer] | None = None
        self._has_reported = False

    def join(self) -> None:
        """Becomes the rank's Python, unless the rank has one."""
        if self._linked or threading.current_thread() is not threading.main_thread():
            return
        peer = self._knock(joins=True)
        answer = peer.receive() if peer.has_news(_ANSWER_TIME) else None
        if not answer or not isinstance(order := answer[0], RunProgram):
            return peer.close()
        try:
            link = AgentLink(peer, order, [])
            self._linked = link, peer
            if not faulthandler.is_enabled():
                faulthandler.enable(link.dump_fd)
            older_gloo.modernize()
            for part in order.parts:
                import_module(part).serve(link)
            unwinding.serve(link)
            python_workers.note_origins(stack_of)
            python_exit.before_threads_are_joined(lambda: self._main_has_ended(link, peer))
            link.start()
            versions.tell(link)
        except BaseException:
            peer.close()  # the agent must not wait for answers
            raise

    def leave(self) -> None:
        """Says the last words, after the program's exit handlers."""
        if not self._linked:
            if self._uncaught_error():
                self._report(peer := self._knock(joins=False))
                peer.has_news(_ANSWER_TIME)  # only a living process can be traced to its rank
                peer.close()
            return
        link, peer = self._linked
        link.send(wrapped.Parting())
        link.send(Done(self._rank, int(self._has_reported), returned=False))
        link.drop_handlers()
        peer.stop_receiving()
        link.hold(_ANSWER_TIME)  # until the link's thread has ended
        if self._has_reported:  # its collectives may be under way, and an abort would hide its status
            groups.allow_finalization(None, keep_groups=False, failed=True)

    def _main_has_ended(self, link: AgentLink, peer: Peer) -> None:
        if not link.in_rank:
            return
        if self._uncaught_error():
            self._report(peer)
        else:
            lingering.announce(link)

    def _report(self, peer: Peer) -> None:
        from rankrun._rank import failure

        if error := self._uncaught_error():
            self._has_reported = peer.send(failure.describe(self._rank, error))

    def _knock(self, *, joins: bool) -> Peer:
        with socket.socket(socket.AF_UNIX) as door:
            door.settimeout(_ANSWER_TIME)
            door.connect(f"\0{self._address}")
            if other_end(door)[1] != os.geteuid():  # anyone may take the address once the job is over
                raise ConnectionRefusedError
            peer = Peer(door.detach())
        peer.send(wrapped.Knock(wrapped.build(), joins))
        return peer
