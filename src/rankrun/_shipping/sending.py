"""Makes sure, before an attempt, that each of these nodes has the project's very files. It may block."""

import json
import os
import time
from collections.abc import Callable, Sequence

from rankrun._base.errors import UsageError
from rankrun._base.text import amount, some_of
from rankrun._records import registry
from rankrun._shipping import messages as s
from rankrun._shipping import waiting
from rankrun._shipping.destination import LARGE, ROUNDS, Destination, each, leaders
from rankrun._shipping.entries import OTHER_VERSIONS
from rankrun._shipping.project import Manifest, Project, Wishes
from rankrun._shipping.returning import WayBack
from rankrun._shipping.transfer import send_files

_RECENT = 7 * 86400  # a node that has gone for good is not to be mentioned for ever


class WayOut:
    def __init__(self, project: Project, wishes: Wishes, job: str, say: Callable[[str], object]) -> None:
        self._project, self._wishes, self._job, self._say = project, wishes, job, say

    def supply(self, nodes: Sequence[Destination], token: str, back: WayBack | None) -> Manifest:
        """Raises UsageError or OSError for a problem here. A node's problem is noted in the node.

        With `back`, what earlier ranks have left in the copies comes back first, and so reaches every node.
        """
        project, is_first = self._project, not any(node.opened for node in nodes)
        manifest = project.manifest(self._wishes)
        lacking = self._lacking(nodes, manifest)
        request = s.OpenCopy(project.key, os.path.basename(project.root) or "project", token)
        each(lacking, lambda node: self._open(node, request))
        holding = [node for node in lacking if node.has_outputs]
        if back and holding and back.bring(holding):
            if is_first:
                hosts = some_of([node.host for node in holding])
                self._say(f"fetched what an earlier job had left on {hosts}, so this job finds it")
            manifest = project.manifest(self._wishes)
        self._announce(lacking, manifest)
        for _ in range(ROUNDS):
            if not (unsteady := self._send(lacking, manifest)):
                break
            manifest = project.manifest(self._wishes)
        else:
            raise UsageError(
                f"{some_of(sorted(unsteady))} kept changing while the project was sent, so the nodes would "
                "not have the same. Have git ignore that, or stop what writes it."
            )
        if not any(node.problem for node in nodes):
            for place, node in enumerate(leaders(lacking)):
                waiting.note(node.record._replace(place=place))
            for node in lacking:
                node.has_outputs = True
        return manifest

    def mention_strays(self, nodes: Sequence[Destination]) -> None:
        """Tells of recent outputs on other nodes, since the job might resume from an older checkpoint."""
        ours = {(node.record.way_back, node.record.folder) for node in nodes}
        strays = [
            copy
            for copy in waiting.waiting_copies()
            if copy.root == self._project.root and copy.time > time.time() - _RECENT
            if self._job not in copy.jobs and (copy.way_back, copy.folder) not in ours
        ]
        running = {entry.id for entry in registry.entries()} if strays else set()
        if strays := [copy for copy in strays if copy.jobs[-1] not in running]:
            job = strays[-1].jobs[-1]
            hosts = some_of([copy.host for copy in strays if job in copy.jobs])
            self._say(f"what job {job} wrote on {hosts} is not here yet. `rankrun fetch {job}` brings it.")

    def _lacking(self, nodes: Sequence[Destination], manifest: Manifest) -> list[Destination]:
        if self._wishes.needs_copy:
            return list(nodes)
        differences: dict[Destination, str] = {}
        request = s.Compare(self._project.root, self._project.key, manifest.script, manifest.ignored_modules)

        def compare(node: Destination) -> None:
            differences[node] = node.line.ask(request, s.Compared, manifest.packed)[0].difference

        # A node that has had a copy in this job keeps to it, since its outputs are there.
        each([node for node in nodes if node.has_folder and not node.opened], compare)
        if same := [node.host for node in nodes if differences.get(node) == ""]:
            self._say(
                f"{self._project.root} on {some_of(same)} has these very files, so the ranks run in it, and "
                "what they write stays there. --ship always brings it back."
            )
        if stale := [node for node in nodes if differences.get(node)]:
            self._say(
                f"{self._project.root} on {some_of([node.host for node in stale])} has other files, such as "
                f"{some_of([differences[stale[0]]])}, so the ranks run in a copy of this machine's."
            )
        return [node for node in nodes if differences.get(node) != ""]

    def _open(self, node: Destination, request: s.OpenCopy) -> None:
        node.opened = opened = node.line.ask(request, s.Opened)[0]
        node.record, node.has_outputs = node.record._replace(folder=opened.folder), opened.unfetched

    def _announce(self, nodes: Sequence[Destination], manifest: Manifest) -> None:
        if new := [node.host for node in nodes if node.opened and node.opened.is_new]:
            sizes = [entry.size for entry in manifest.entries if entry.is_file]
            files = f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {amount(sum(sizes))}"
            self._say(f"copying {self._project.root} ({files}) to {some_of(new)}")
        if nodes and manifest.credentials:
            self._say(
                f"not shipped, as it may hold credentials: {some_of(manifest.credentials)}. "
                "If the job needs it, name it with --ship-also."
            )

    def _send(self, nodes: Sequence[Destination], manifest: Manifest) -> set[str]:
        """Gives the files that have changed since the manifest was made."""
        answers: dict[Destination, s.Supplied] = {}

        def supply(node: Destination) -> None:
            own_folder = self._project.root if node.has_folder else ""
            request = s.Supply(node.host, self._job, own_folder, manifest.script, manifest.ignored_modules)
            wanted = node.line.ask(request, s.Wanted, manifest.packed)[1]
            size = sum(size - offset for _, offset, size in json.loads(wanted))
            if size > LARGE and node is first[0] and node.opened and not node.opened.is_new:
                self._say(f"sending {amount(size)} to {node.host}")
            send_files(node.line, self._project.root, wanted, manifest.sources)
            answers[node] = node.line.receive(s.Supplied)[0]

        each(first := leaders(nodes), supply)
        if not any(node.problem or answers[node].unsteady for node in first):
            each([node for node in nodes if node not in answers], supply)  # these only check, as a rule
        self._tell(answers)
        return {path for answer in answers.values() for path in answer.unsteady}

    def _tell(self, answers: dict[Destination, s.Supplied]) -> None:
        texts = {
            "set_aside": "{paths} had been changed in the copy on {hosts}, and gave way to this machine's. "
            f"The other version comes back in {OTHER_VERSIONS}/{self._job}.",
            "own": "the ranks on {hosts} find {paths} as earlier ones left it, since that was not fetched.",
            "linked": "the copy on {hosts} has links to what only the node has: {paths}. "
            "What is written inside a linked folder stays there.",
        }
        for field, text in texts.items():
            if found := {
                node.host: paths for node, said in answers.items() if (paths := getattr(said, field))
            }:
                every = sorted({path for paths in found.values() for path in paths})
                self._say(text.format(paths=some_of(every), hosts=some_of(sorted(found))))
