"""Preloads what the agent asks for, and forks ranks that become the agent's own children.

request    what the template does                                           its answer
Preload    imports each step, and exits at one that makes forks unsafe      Preloaded
Fork       forks ranks, or a branch: a template that goes on from here      Forked
Review     says whether it is still fit for a new command                   Preloaded
Streams    takes on other standard streams                                  none
"""

import gc
import os
import sys
from typing import NoReturn

from rankrun._rank import main as rank
from rankrun._rank.program import importer, load
from rankrun._warm import pages
from rankrun._warm.review import ImportRecord
from rankrun._warm.safety import ImportWatch, reseed_after_fork
from rankrun._warm.shims import teardown
from rankrun._wire.peer import Peer
from rankrun._wire.rank_messages import Streams
from rankrun._wire.template_messages import Fork, Forked, Preload, Preloaded, Review

_MANY_FORKS = 16
_LULL = 0.25  # seconds


def main(arguments: list[str]) -> NoReturn:
    # A collection would write to every object's page, in the template now and in each rank later.
    gc.disable()
    _ForkServer(Peer(int(arguments[0]))).serve()


class _ForkServer:
    def __init__(self, agent: Peer) -> None:
        self._agent = agent
        self._watch = ImportWatch()
        self._small_pages: list[int] | None = None  # those still to be moved, once listed
        self._forks = 0
        self._record: ImportRecord | None = None

    def serve(self) -> NoReturn:
        while received := self._agent.receive():
            request = received[0]
            if isinstance(request, Preload):
                self._preload(request)
            elif isinstance(request, Fork):
                self._fork(self._agent.take_descriptors(), request)
            elif isinstance(request, Review) and self._record:
                os.chdir(request.cwd)
                importer.enter(request.program)
                self._agent.send(Preloaded(0, self._record.adopt(request.env, self._watch.read)))
            elif isinstance(request, Streams):  # a branch gets its own
                for number, fd in enumerate(self._agent.take_descriptors()):
                    os.dup2(fd, number)
                    os.close(fd)
        os._exit(0)

    def _preload(self, request: Preload) -> None:
        for part in request.parts:  # before the program's folder can stand in for a module that they need
            __import__(part)
        os.chdir(request.cwd)
        importer.enter(request.program)
        steps = request.preload.steps
        if request.lasting:
            self._record = self._record or ImportRecord(os.environ)
            sys.meta_path.insert(0, self._record)
        self._watch.start()

        serving = False

        def finish_and_serve() -> NoReturn:
            """Serves from inside a step that is a call, so that each rank starts within that call."""
            nonlocal serving
            self._check(len(steps) - 1, self._watch.problem())
            self._finish(steps)
            serving = True
            self.serve()

        for done, step in enumerate(steps):
            try:
                if step.endswith("()"):
                    culprits = load(step[:-2])(request.preload.data, finish_and_serve)
                    self._check(done, "ended early", culprits)
                loaded = len(sys.modules)
                _import(step)
            except BaseException as error:
                if serving:
                    raise  # this is a rank, on its way to Python's exit
                self._check(done, f"raised {type(error).__name__}: {error}")
            if len(sys.modules) != loaded:
                self._check(done, self._watch.problem())
        if self._record:
            sys.meta_path.remove(self._record)
            self._record.take(steps)
        self._finish(steps)

    def _check(self, done: int, problem: str, culprits: dict[str, str] | None = None) -> None:
        if problem:
            self._agent.send(Preloaded(done, problem, culprits))
            os._exit(0)

    def _finish(self, steps: list[str]) -> None:
        """Makes the process ready to fork, and tells the agent."""
        self._watch.stop()
        teardown.freeze()
        self._small_pages = None
        self._agent.send(Preloaded(len(steps), ""))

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
                    _ForkServer(Peer(control)).serve()
                reseed_after_fork()
                rank.run_rank(control, parent)
            os.close(control)
            pids.append(pid)
        self._agent.send(Forked(pids, problem))
        os._exit(0)


def _import(step: str) -> None:
    """Imports "module", or "module:name" as a from-import would."""
    module, _, name = step.partition(":")
    try:
        __import__(module, fromlist=[name] if name else [])
    except ModuleNotFoundError as error:
        # The program may well expect that. If it does not, it meets the same error itself.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
