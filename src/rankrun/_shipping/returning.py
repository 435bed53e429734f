"""Brings what ranks wrote in their copies into the project, and never loses a version. It may block."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankrun._base.text import amount, some_of
from rankrun._shipping import messages as s
from rankrun._shipping import waiting
from rankrun._shipping.destination import LARGE, ROUNDS, Destination, each, leaders
from rankrun._shipping.entries import FOLDER, OTHER_VERSIONS, Entry, never_travels, short_digest
from rankrun._shipping.line import LineCut, packed
from rankrun._shipping.project import Project
from rankrun._shipping.root import OWN_PREFIX, is_within
from rankrun._shipping.slots import take_lock
from rankrun._shipping.transfer import NO_ROOM, Placer, Staging, make_ignored_folder, trouble_with

_HERE = "here"  # stands for a host, for the version that the project had


class _Change(NamedTuple):
    node: Destination
    entry: Entry
    replaced: str  # the version that the node had been given; empty for a new file


class WayBack:
    def __init__(self, project: Project, job: str, say: Callable[[str], object], arrived: list[str]) -> None:
        """Adds the files that it puts in their places to `arrived`."""
        self._project, self._root, self._job, self._say = project, project.root, job, say
        self._aside = os.path.join(OTHER_VERSIONS, job)
        self._arrived = arrived

    def bring(self, nodes: Sequence[Destination]) -> bool:
        """Says whether anything came. A node whose `has_outputs` stays may have a problem that says why."""
        with self._alone(nodes):
            return self._bring(nodes)

    @contextlib.contextmanager
    def _alone(self, nodes: Sequence[Destination]) -> Iterator[None]:
        """Waits for any other rankrun that fetches into this project, since both would write one file."""
        with open(self._project.lock_file, "ab") as lock:
            for turn in itertools.count():
                # It polls, since a wait for a lock cannot be called off.
                if take_lock(lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB) or all(
                    it.line.why_cut for it in nodes
                ):
                    break
                if turn == 250:
                    self._say("waiting for another rankrun, which is fetching into this project")
                time.sleep(0.02)
            yield

    def _bring(self, nodes: Sequence[Destination]) -> bool:
        came, unfinished = False, leaders(nodes)
        for _ in range(ROUNDS):
            changes = self._ask(unfinished)
            missing = self._receive(changes)
            whole = [it for it in changes if not it.node.problem and it not in missing]
            self._place(whole)
            self._confirm(unfinished, whole, incomplete={change.node for change in missing})
            came |= bool(whole)
            # If a node is lost, another that sees the same copy takes its place.
            settled = {node.opened.claim for node in nodes if node.opened and not node.has_outputs}
            for node in nodes:
                node.has_outputs &= not (node.opened and node.opened.claim in settled)
            unfinished = [node for node in leaders(nodes) if node.has_outputs and not node.in_use]
            if not unfinished:
                break
        for node in unfinished:
            node.problem = "its files kept changing while they were fetched."
        return came

    def _ask(self, nodes: Sequence[Destination]) -> list[_Change]:
        found: dict[Destination, list[_Change]] = {}

        def ask(node: Destination) -> None:
            answer, payload = node.line.ask(s.ListChanges(), s.Changed)
            node.in_use |= answer.in_use
            if answer.outside:
                self._say(f"{some_of(answer.outside)} lies outside the project, and stays on {node.host}.")
            changes = [_Change(node, Entry(*entry), replaced) for entry, replaced in json.loads(payload)]
            for path in (change.entry.path for change in changes):
                if any(
                    part in ("", ".", "..") or "\0" in part or never_travels(part) for part in path.split("/")
                ):
                    raise LineCut(
                        f"it offered the path {path!r}, which a node may not write. Nothing was taken."
                    )
            found[node] = sorted(changes, key=lambda change: change.entry)

        each(nodes, ask)
        return [change for node in nodes for change in found.get(node, ())]

    def _receive(self, changes: Sequence[_Change]) -> set[_Change]:
        """Takes each version from the first node that has it. Gives the changes whose bytes are not here."""
        self._sources: dict[str, _Change] = {}
        needed = [it for it in changes if it.entry.is_file and self._local(it.entry.path) != it.entry.version]
        shares: dict[Destination, list[Entry]] = {}
        for change in needed:
            if self._sources.setdefault(change.entry.version, change) is change:
                shares.setdefault(change.node, []).append(change.entry)
        if (size := sum(change.entry.size for change in self._sources.values())) > LARGE:
            hosts = some_of([node.host for node in shares])
            self._say(
                f"fetching {amount(size)} from {hosts}. After a Ctrl-C, `rankrun fetch` goes on with it."
            )
        unsteady: set[str] = set()

        def receive(node: Destination) -> None:
            try:
                unsteady.update(
                    entry.version for entry in self._staging(node).receive(node.line, shares[node])
                )
            except OSError as error:
                node.line.cut(_cannot_write(error))
            node.line.receive(s.Finished)

        each(shares, receive)
        self._needed = set(needed)
        return {
            it
            for it in needed
            if it.entry.version in unsteady or self._sources[it.entry.version].node.problem
        }

    def _place(self, changes: Sequence[_Change]) -> None:
        distinct = {it.entry[:2]: it.entry for it in changes if it in self._needed}.values()
        staged = [(entry, self._staging(self._sources[entry.version].node)) for entry in distinct]
        placer, versions = Placer(staged), dict[str, set[str]]()
        for change in changes:
            versions.setdefault(change.entry.path, set()).add(change.entry.version)
        aside: dict[str, str] = {}
        placed: dict[str, str] = {}
        disputed, overtaken, kept = set[str](), set[str](), set()
        for change in changes:
            node, entry, replaced = change
            try:
                local = placed.get(entry.path) or self._local(entry.path)
                if local == entry.version:
                    placed[entry.path] = local
                if local == entry.version or node.problem or (entry.is_file and change not in self._needed):
                    continue
                is_free = not local or (local == replaced and FOLDER not in (local, entry.version))
                if is_free and entry.path not in placed and (file := self._way_to(entry.path)):
                    if local and len(versions[entry.path]) > 1:
                        shutil.move(file, self._beside(_HERE, entry.path))
                    placer.place(entry, file)
                    placed[entry.path] = entry.version
                    self._arrived += [entry.path] * (entry.version != FOLDER)
                elif entry.version != FOLDER and entry[:2] not in kept:
                    kept.add(entry[:2])
                    placer.place(entry, file := self._beside(node.host, entry.path))
                    aside.setdefault(entry.path, os.path.relpath(file, self._root))
                    (disputed if entry.path in placed else overtaken).add(entry.path)
            except OSError as error:
                node.problem = _cannot_write(error)
        self._project.outputs.add(aside | {path: path for path in placed})
        where = os.path.join(self._root, self._aside)
        if disputed := disputed - overtaken:
            self._say(
                f"the nodes wrote different versions of {some_of(sorted(disputed))}. "
                f"The first node's is in its place, and the others are in {where}"
            )
        if overtaken:
            self._say(
                f"{some_of(sorted(overtaken))} cannot take its place here, which holds a version that the "
                f"nodes were not given, or a link out of the project. What the ranks wrote is in {where}"
            )

    def _confirm(
        self, nodes: Sequence[Destination], whole: Sequence[_Change], incomplete: set[Destination]
    ) -> None:
        versions: dict[Destination, dict[str, str]] = {node: {} for node in nodes}
        for node, entry, _ in whole:
            versions[node][entry.path] = entry.version

        def confirm(node: Destination) -> None:
            is_all = node not in incomplete and not node.in_use
            self._staging(node).remove()
            node.line.ask(s.Confirm(is_all), s.Finished, packed(versions[node]))
            if is_all:
                node.has_outputs = False
                waiting.forget(node.record)

        each(nodes, confirm)

    def _staging(self, node: Destination) -> Staging:
        name = f"{OWN_PREFIX}incoming-{short_digest(node.record.way_back, node.record.folder)}"
        return Staging(os.path.join(self._root, name))

    def _local(self, path: str) -> str:
        try:
            return self._project.versions.version_at(path)
        except OSError:
            return "unreadable"

    def _way_to(self, path: str) -> str | None:
        """Makes the folders above a path, unless a file is in the way or a link leads out of the project."""
        parent = os.path.realpath(os.path.dirname(os.path.join(self._root, path)))
        inner = parent.removeprefix(self._root).split("/")
        if not is_within(parent, self._root) or any(map(never_travels, inner)):
            return None
        try:
            os.makedirs(parent, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return None
        return os.path.join(parent, os.path.basename(path))

    def _beside(self, host: str, path: str) -> str:
        """Gives an unused place for a version that cannot have its own. Raises OSError."""
        if not self._way_to(os.path.join(self._aside, "-")):
            raise OSError(0, "it is no plain folder of the project", os.path.join(self._root, self._aside))
        make_ignored_folder(os.path.join(self._root, OTHER_VERSIONS))
        first = os.path.join(self._aside, host.replace("/", "_"))
        folders = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        files = (self._way_to(os.path.join(folder, path)) for folder in folders)
        return next(file for file in files if file and not os.path.lexists(file))


def _cannot_write(error: OSError) -> str:
    cure = "Make room" if error.errno in NO_ROOM else "Mend that"
    return f"this machine cannot write {trouble_with(error)}. {cure}."
