"""Sees to it that every node has the project before an attempt, and that its outputs come back after the job.

Most jobs run where the folder is shared, and pay for one question to each node. Only for the others is
errands.py loaded, which does the work on threads.
"""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from rankrun._driver.context import JobContext
from rankrun._driver.link import Link, Lost, deaf
from rankrun._transport.table import traits_of
from rankrun._wire import messages as m
from rankrun._wire.loop import Callback
from rankrun._wire.runtime import ProjectCopy

if TYPE_CHECKING:
    from rankrun._driver.errands import Errands

Problems = Mapping[Link, str]  # a clause for each node that cannot start


class Shipper:
    def __init__(self) -> None:
        self.copies: dict[Link, ProjectCopy] = {}
        self.losses: list[str] = []  # outputs that should have come back, and have not
        self.errands: Errands | None = None
        self._after_return: list[Callback] = []
        self._done: Callable[[Problems], object] | None = None
        self._asked: set[Link] = set()
        self._mark: str | None = None

    def serve(self, context: JobContext) -> None:
        self._context = context

    def supply(self, links: Sequence[Link], done: Callable[[Problems], object]) -> None:
        context, ship = self._context, self._context.options.ship
        if ship == "never" or (
            ship == "auto" and traits_of(context.plan).is_local and not context.options.image
        ):
            done({})
            return
        self._links, self._done = links, done
        context.state_disk.do(partial(self._leave_mark, done))

    def cancel(self) -> list[Link]:
        late, self._done = list(self._links) if self._done else [], None
        self._end_asking()
        if late and self.errands:
            self.errands.call_off("its copy of the project was called off.")
        return late

    def after_return(self, action: Callback, busy: Link | None = None) -> None:
        if self.errands and (busy in self.copies or not busy):
            if busy:
                self.errands.keep_open(busy)
            self._after_return.append(action)
        else:
            action()

    def bring_back(self, succeeded: bool, done: Callback) -> None:
        def finish(losses: list[str]) -> None:
            self.losses = losses
            while self._after_return:
                self._after_return.pop(0)()
            done()

        if self.errands:
            self.errands.bring_back(succeeded, finish)
        else:
            done()

    def give_up(self) -> None:
        """Leaves on the nodes what is on its way back."""
        if self.errands and not self._done:
            self.errands.call_off("rankrun was interrupted.")

    def _leave_mark(self, done: object) -> None:
        """Runs on the disk's thread."""
        from rankrun._shipping import root

        context, mark, identity = self._context, None, []
        folder = root.project_root(os.path.realpath(context.cwd))
        if context.options.ship == "auto" and any(folder not in link.shares for link in self._links):
            mark = root.leave_mark(folder, os.urandom(8).hex())
            identity = [] if mark else root.identity(folder)
        context.loop.post(partial(self._ask, m.FindProject(folder, mark, identity), done))

    def _ask(self, question: m.FindProject, done: object) -> None:
        self._root, self._mark = question.root, question.mark
        self._has_folder: set[Link] = set()
        if done is not self._done:
            return self._end_asking()
        if self._context.options.ship == "auto":
            self._asked = {link for link in self._links if self._root not in link.shares and not link.lost}
        for link in self._asked:
            link.about_project = self._heard
            link.send(question)
        self._go_on()

    def _heard(self, link: Link, message: m.Message, payload: bytes) -> None:
        is_answer = isinstance(message, m.FoundProject) and message.mark == self._mark
        if (is_answer or isinstance(message, Lost)) and link in self._asked:
            self._asked.remove(link)
            link.about_project = deaf
            if isinstance(message, m.FoundProject) and message.is_shared:
                link.shares.add(self._root)
            elif isinstance(message, m.FoundProject) and message.has_folder:
                self._has_folder.add(link)
            self._go_on()

    def _end_asking(self) -> None:
        while self._asked:
            self._asked.pop().about_project = deaf
        if self._mark:
            self._context.state_disk.do(partial(_remove, self._mark))
        self._mark = None

    def _go_on(self) -> None:
        if not self._asked:
            self._end_asking()
            self._context.state_disk.when_done(partial(self._ship, self._done))  # no rank may see the mark

    def _ship(self, done: object) -> None:
        if done is not self._done:
            return
        always = self._context.options.ship == "always"
        lacking = [link for link in self._links if always or self._root not in link.shares]
        if not lacking or any(link.lost for link in self._links):
            return self._finish(done, {}, {})
        from rankrun._driver.errands import Errands

        self.errands = self.errands or Errands(self._context, self._root)
        self.errands.supply(
            lacking,
            self._has_folder,
            partial(self._finish, done),
            others_share=len(lacking) < len(self._links),
        )

    def _finish(self, wanted: object, copies: dict[Link, ProjectCopy], problems: Problems) -> None:
        if (done := self._done) and done is wanted:
            self._done, self.copies = None, copies
            done({**{link: link.lost for link in self._links if link.lost}, **problems})


def _remove(file: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file)
