"""Runs a job's shipping, which blocks, on threads beside the driver's loop, and words how it went."""

import os
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.text import some_of
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link, Lost, deaf
from rankrun._shipping import editable, waiting
from rankrun._shipping.destination import Destination, each
from rankrun._shipping.line import CargoLine
from rankrun._shipping.messages import OpenCopy, Opened
from rankrun._shipping.project import Project, Wishes
from rankrun._shipping.returning import WayBack
from rankrun._shipping.sending import WayOut
from rankrun._shipping.transfer import trouble_with
from rankrun._transport.base import NODE_GONE
from rankrun._transport.table import traits_of
from rankrun._wire.codec import Message
from rankrun._wire.loop import raise_here
from rankrun._wire.runtime import ProjectCopy

_COPY_GONE = "its copy of the project has been removed."


class Errands:
    """Does one errand at a time. All its methods are for the loop."""

    def __init__(self, context: JobContext, root: str) -> None:
        self._context, self._root = context, root
        self._nodes: dict[Link, Destination] = {}
        self._latest: Collection[Link] = ()  # those of the last attempt
        self._busy: Collection[Link] = ()
        self._queued: list[Callable[[], object]] = []
        self._project: Project | None = None
        self._left_out: list[str] = []
        self._shared_since = 0  # if some ranks write in the project itself, and others in copies
        self.arrived: list[str] = []

    def supply(
        self,
        links: Sequence[Link],
        have_folder: Collection[Link],
        done: Callable[[dict[Link, ProjectCopy], Mapping[Link, str]], object],
        *,
        others_share: bool,
    ) -> None:
        context, options, program = self._context, self._context.options, self._context.spec.program
        nodes = [self._node(link, self._record(link), has_folder=link in have_folder) for link in links]
        is_file = program.kind == "script" or (program.kind == "command" and os.sep in program.target)
        wishes = Wishes(
            os.path.realpath(context.cwd),
            program.target if is_file else "",
            options.ship_also,  # type: ignore[arg-type]
            options.envfile or "",
            is_command=program.kind == "command",
            # What is written among an image's own files ends with the container.
            needs_copy=context.spec.needs_copy or bool(options.image) or traits_of(context.plan).runs_image,
        )

        def work() -> ProjectCopy:
            self._note_shared_outputs()
            out = WayOut(self._open(), wishes, context.run_id, self._say)
            manifest = out.supply(nodes, context.agents.token, self._way_back() if options.fetch else None)
            if others_share and any(node.opened for node in nodes):
                self._shared_since = self._open().outputs.now()
            if not context.spec.is_test:
                out.mention_strays(nodes)
            self._left_out = [*manifest.left_out, *manifest.credentials]
            given = (
                "" if traits_of(context.plan).forwards_variables else context.environ.get("PYTHONPATH", "")
            )
            folders = editable.import_folders(self._root, filter(None, given.split(os.pathsep)))
            return ProjectCopy(self._names_of_root(), "", manifest.environments, folders)

        def finish(copy: ProjectCopy | None, error: str) -> None:
            problems = {link: node.problem for link, node in zip(links, nodes, strict=True) if node.problem}
            if not copy or problems:
                done({}, dict.fromkeys(links, error) if error else problems)
                return
            self._latest, pairs = links, zip(links, nodes, strict=True)
            done({link: copy._replace(folder=node.opened.folder) for link, node in pairs if node.opened}, {})

        self._run(links, work, finish)

    def visit(self, copies: Mapping[Link, waiting.WaitingCopy], done: Callable[[list[str]], object]) -> None:
        """Opens the copies that earlier jobs have left, for `bring_back`, and names those that are gone."""
        nodes = [self._node(link, record) for link, record in copies.items()]
        gone: list[str] = []

        def open_one(node: Destination) -> None:
            opened = node.line.ask(OpenCopy("", "", "", node.record.folder), Opened)[0]
            node.opened, node.problem = (opened, "") if opened.folder else (None, _COPY_GONE)

        def work() -> None:
            each(nodes, open_one)
            for node in nodes:
                node.has_outputs = node.problem not in (NODE_GONE, _COPY_GONE)
                if not node.has_outputs:
                    waiting.forget(node.record)
                    gone.append(f"nothing can come from {node.host}: {node.problem}")

        self._latest = list(copies)
        self._run(self._latest, work, lambda *_: done(gone))

    def keep_open(self, link: Link) -> None:
        for node in self._nodes.values():
            node.in_use |= bool(
                node.opened and (own := self._nodes[link].opened) and node.opened.claim == own.claim
            )

    def bring_back(self, succeeded: bool, done: Callable[[list[str]], object]) -> None:
        """Calls back with what makes a job that `succeeded` fail after all."""
        if self._busy:  # an errand that was called off
            return self._queued.append(partial(self.bring_back, succeeded, done))
        holding = {link: node for link, node in self._nodes.items() if node.has_outputs}
        if not (holding and self._context.options.fetch):
            done(self._account(holding, succeeded))
            return

        def finish(_: object, error: str) -> None:
            for node in holding.values():
                node.problem = node.problem or error
            done(self._account({link: node for link, node in holding.items() if node.has_outputs}, succeeded))

        def work() -> None:
            self._note_shared_outputs()
            self._way_back().bring(list(holding.values()))

        self._run(list(holding), work, finish)

    def call_off(self, why: str) -> None:
        for link in self._busy:
            link.close(why)

    def hint(self, failure: str) -> str:
        """Says that a file which the failure names was not shipped, if so."""
        words = {*re.findall(r"[\w.-]+", failure), *re.findall(r"\w+", failure)}
        missing = re.search("No such file|No module named|not found|does not exist|NotFound", failure)
        named = [
            it
            for it in self._left_out
            if os.path.basename(it.rstrip("/")).partition(".")[0] in words or os.path.basename(it) in words
        ]
        if not (missing and named):
            return ""
        lack = f"The nodes' copy of the project lacks {some_of(named)}."
        return f"{lack} If the job needs that, name it with --ship-also."

    def _account(self, left: Mapping[Link, Destination], succeeded: bool) -> list[str]:
        """Tells of the outputs that are still on nodes."""
        context, groups = self._context, dict[tuple[str, bool], list[str]]()
        for link, node in left.items():
            if link in self._latest or node.opened:
                groups.setdefault((node.problem, link in self._latest), []).append(node.host)
        wait = 0 if context.spec.fetches else traits_of(context.plan).fetch_wait
        job = next((node.record.jobs[-1] for node in left.values()), "")
        cure = f"`rankrun fetch {job}` brings it back" + (f", within {wait / 60:g} minutes." if wait else ".")
        doubtful, losses = f"If the node is still there, {cure}", []
        for (problem, is_needed), hosts in groups.items():
            if not context.options.fetch:
                if context.spec.prints_failure:
                    self._say(f"what the ranks wrote stays on {some_of(hosts)}. {cure}")
            elif not problem:
                self._say(f"more may yet be written on {some_of(hosts)}. {cure}")
            elif succeeded and is_needed:
                losses.append(
                    f"what the ranks wrote on {some_of(hosts)} has not come back: {problem}\n{doubtful}"
                )
            else:
                why = problem.partition("\n")[0]
                self._say(f"what the ranks wrote on {some_of(hosts)} has not come back: {why} {doubtful}")
        return losses

    def _node(self, link: Link, record: waiting.WaitingCopy, *, has_folder: bool = False) -> Destination:
        if link not in self._nodes:
            self._nodes[link] = Destination(
                CargoLine(self._context.loop, link.send), record, has_folder=has_folder
            )
        return self._nodes[link]

    def _record(self, link: Link) -> waiting.WaitingCopy:
        context = self._context
        options = {name: getattr(context.options, name) for name in waiting.REACHING}
        host = link.hello.host if link.hello and traits_of(context.plan).agent_names_host else link.host
        way_back = context.agents.way_back(link)
        return waiting.WaitingCopy(
            self._root, context.cwd, "", host, context.plan.via, way_back, options, [context.run_id]
        )

    def _run(
        self, links: Collection[Link], work: Callable[[], Any], done: Callable[[Any, str], object]
    ) -> None:
        """Calls `done` with what `work` gave, or else with a clause about its error."""
        if self._busy:  # with an errand that was called off
            return self._queued.append(partial(self._run, links, work, done))
        loop, self._busy = self._context.loop, links
        for link in links:
            link.about_project = self._heard
            if link.lost:
                self._nodes[link].line.cut(link.lost)

        def run() -> None:
            try:
                loop.post(partial(finish, work(), ""))
            except UsageError as error:
                loop.post(partial(finish, None, str(error)))
            except OSError as error:
                why = (
                    f"this machine cannot use {trouble_with(error)}. Mend that, or have git ignore the file."
                )
                loop.post(partial(finish, None, why))
            except BaseException as error:  # a bug, which must end the job and not just this thread
                loop.post(partial(raise_here, error))

        def finish(result: object, error: str) -> None:
            self._busy = ()
            for link in links:
                link.about_project = deaf
                if why := self._nodes[link].line.why_cut:
                    link.close(why)  # its agent may be in mid-transfer
            done(result, error)
            while self._queued and not self._busy:
                self._queued.pop(0)()

        threading.Thread(target=run, name="rankrun shipping", daemon=True).start()

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        line = self._nodes[link].line
        line.cut(message.why) if isinstance(message, Lost) else line.hear(message, payload)

    def _say(self, text: str) -> None:
        """Shows a note, but not to a session that has seen it. Any thread may call it."""
        if text not in self._context.agents.told:
            self._context.agents.told.add(text)
            self._context.logs.say(text)

    def _note_shared_outputs(self) -> None:
        since, self._shared_since = self._shared_since, 0
        if since:
            self._open().outputs.add_changed_since(since)

    def _open(self) -> Project:
        self._project = self._project or Project(self._root)
        return self._project

    def _way_back(self) -> WayBack:
        job = next((node.record.jobs[-1] for node in self._nodes.values()), self._context.run_id)
        return WayBack(self._open(), job, self._say, self.arrived)

    def _names_of_root(self) -> list[str]:
        """Gives the folder's real path, and the one by which the user's shell came there."""
        names = [self._root]
        for folder in (self._context.environ.get("PWD", ""), self._context.cwd):
            while os.path.isabs(folder) and folder != "/" and os.path.realpath(folder) != self._root:
                folder = os.path.dirname(folder)
            names += [folder] * (os.path.isabs(folder) and folder != "/")
        return list(dict.fromkeys(names))
