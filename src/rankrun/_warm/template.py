"""Is a template: imports what its planner decides on, and forks ranks that become the agent's own children.

request    what the template does                                           its answer
Preload    gets ready for a job, or finds that it cannot, and exits         Preloaded
Fork       forks ranks, or branches: templates that go on from here         Forked
Streams    takes on other standard streams                                  none
"""

import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from rankrun._rank import main as rank
from rankrun._rank.link import AgentLink
from rankrun._warm import pages
from rankrun._warm.learning import RankWatch
from rankrun._warm.origins import top
from rankrun._warm.planner import Planner
from rankrun._warm.safety import reseed_after_fork
from rankrun._warm.shims import teardown
from rankrun._warm.stock import GiveUp
from rankrun._wire.peer import Peer
from rankrun._wire.rank_messages import Streams
from rankrun._wire.template_messages import BRANCH, Fork, Forked, Preload, Preloaded

_MANY_FORKS = 6
_LULL = 0.25  # seconds
_MOST_NAMED = 4


def main(arguments: list[str]) -> NoReturn:
    # A collection would write to every object's page, in the template now and in each rank later.
    gc.disable()
    _ForkServer(Peer(int(arguments[0])), Planner()).serve()


class _ForkServer:
    def __init__(self, agent: Peer, planner: Planner) -> None:
        self._agent, self._planner, self._stock = agent, planner, planner.stock
        self._small_pages: list[int] | None = None  # those still to be moved, once listed
        self._forks = 0
        self._frozen: object = None  # what it had imported when it last froze its objects
        self._read: list[str] = []  # the variables that its collection asked for
        self._seeds: list[Callable[[], object]] = []

    def serve(self) -> NoReturn:
        while received := self._agent.receive():
            request = received[0]
            if isinstance(request, Preload):
                self._preload(request)
            elif isinstance(request, Fork):
                self._fork(self._agent.take_descriptors(), request)
            elif isinstance(request, Streams):  # a branch gets its own
                for number, fd in enumerate(self._agent.take_descriptors()):
                    os.dup2(fd, number)
                    os.close(fd)
        os._exit(0)

    def _preload(self, request: Preload) -> None:
        stock = self._stock
        try:
            verdict = self._planner.prepare(request)
        except GiveUp as answer:
            self._give_up(answer)
        if verdict == BRANCH and stock.is_branch:
            self._collect(request)
        if (imported := (len(stock.shelf.steps), len(sys.modules))) != self._frozen:
            teardown.freeze()
            self._frozen, self._small_pages = imported, None
        steps = sorted(stock.shelf.steps, key=lambda step: -step.seconds)
        holds = list(dict.fromkeys(top(step.root) for step in steps if step.modules))
        self._agent.send(Preloaded(verdict, stock.depends(self._read), holds=holds[:_MOST_NAMED]))

    def _collect(self, request: Preload) -> NoReturn:
        from rankrun._warm.collecting import Collection

        collection = Collection(self._stock, self._give_up)

        def serve() -> NoReturn:
            self._read, self._seeds = list(collection.read), collection.seeds
            self._preload(request)
            self.serve()

        collection.run(serve)

    def _give_up(self, answer: GiveUp) -> NoReturn:
        self._agent.send(answer.args[0])
        os.killpg(os.getpid(), signal.SIGKILL)  # with any process that a trial import has started
        os._exit(0)

    def _watch_rank(self, link: AgentLink) -> None:
        for restore in self._seeds:
            restore()
        RankWatch(self._stock.recorder, self._planner.outlook, link)

    def _fork(self, controls: list[int], request: Fork) -> None:
        """Forks a rank for each descriptor, from a parent that ends at once and so hands them to the agent.

        The last time, that parent is the template itself. Otherwise it is a copy made for the purpose.
        """
        if request.standby:
            self._collapse(while_idle=False)  # later, the ranks would keep the small pages alive
        try:
            middle = 0 if request.last else os.fork()
        except OSError as error:
            self._agent.send(Forked([], str(error)))
            os._exit(0)
        if middle == 0:
            self._fork_ranks(controls, request.branch)
        for fd in controls:
            os.close(fd)
        if os.waitpid(middle, 0)[1] != 0:
            os._exit(0)  # the agent waits for an answer, and takes this end of file for one
        self._forks += 1
        # The move takes a core from short-lived ranks, for about as long as it saves in many forks.
        if self._forks >= _MANY_FORKS or (self._forks > 1 and not self._agent.has_news(_LULL)):
            self._collapse(while_idle=True)

    def _collapse(self, *, while_idle: bool) -> None:
        """Moves the heap into huge pages, piece by piece: all of it can take half a second in a VM."""
        if self._stock.serves_one_rank:
            return  # each rank's branch would make a copy of its own
        if self._small_pages is None:
            self._small_pages = pages.heap()
        while self._small_pages and not (while_idle and self._agent.has_news()):
            pages.collapse(self._small_pages.pop())

    def _fork_ranks(self, controls: list[int], branch: bool) -> NoReturn:
        pids, problem, parent = [], "", os.getpid()
        for index, control in enumerate(controls):
            try:
                pid = os.fork()
            except OSError as error:
                problem = str(error)
                break
            if pid == 0:
                self._agent.close()
                for fd in controls[index + 1 :]:
                    os.close(fd)
                os.setsid()
                if branch:
                    self._stock.trunk = list(self._stock.shelf.steps)
                    _ForkServer(Peer(control), self._planner).serve()
                reseed_after_fork()
                rank.run_rank(control, parent, self._watch_rank)
            os.close(control)
            pids.append(pid)
        self._agent.send(Forked(pids, problem))
        os._exit(0)
