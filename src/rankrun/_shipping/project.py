"""A project as its driver knows it: its entries now, and the outputs that came back to it earlier."""

import contextlib
import itertools
import os
from collections.abc import Collection
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._records.state import state_folder
from rankrun._shipping.entries import FOLDER, Entry, Versions, is_environment, load, save, short_digest
from rankrun._shipping.line import packed
from rankrun._shipping.listing import TooLarge, list_project
from rankrun._shipping.outputs import Outputs
from rankrun._shipping.root import is_within


class Wishes(NamedTuple):
    """What a job adds to its project, or takes from it. Paths are as the user gave them."""

    cwd: str
    script: str = ""
    also: Collection[str] = ()  # --ship-also
    envfile: str = ""
    is_command: bool = False  # one outside the project is then the node's own affair
    needs_copy: bool = False  # a node's own folder will not do, though it has the very files


class Manifest(NamedTuple):
    entries: list[Entry]
    packed: bytes
    credentials: list[str]  # files that were held back
    left_out: list[str]
    environments: list[str]
    script: list[str]  # the path and version of one that lies outside the project, or nothing
    sources: dict[str, str]  # the file of each entry that does not lie at its own path

    @property
    def ignored_modules(self) -> list[str]:
        return [path.rstrip("/") for path in self.left_out if path.endswith((".py", "/"))]


class Project:
    """Its methods raise OSError or UsageError."""

    def __init__(self, root: str) -> None:
        self.root = root
        # Not the machine's name alone, which a laptop takes from each network that it joins.
        self.key = f"{_plain(os.path.basename(root))}-{short_digest(_machine(), root)}"
        self._folder = os.path.join(state_folder("shipped"), self.key)
        self.outputs = Outputs(root, os.path.join(self._folder, "outputs"))
        self.lock_file = os.path.join(self._folder, "fetching")
        self.versions = Versions(root, load(os.path.join(self._folder, "seen.json")))

    def manifest(self, wishes: Wishes) -> Manifest:
        root, script = self.root, os.path.join(wishes.cwd, wishes.script)
        main = self._of_project(script) if wishes.script and os.path.exists(script) else None
        also = [self._named(wishes.cwd, path) for path in wishes.also]
        if wishes.envfile and os.path.isfile(envfile := os.path.join(wishes.cwd, wishes.envfile)):
            also += filter(None, [self._of_project(envfile)])
        is_folder = bool(main) and os.path.isdir(script)
        outputs = self.outputs.current()
        try:
            listing = list_project(
                root,
                wishes.cwd,
                main=os.path.join(main or "", "__main__.py") if is_folder else main or "",
                also=also,
                outputs=[path for path, file in outputs.items() if path == file],
            )
        except TooLarge as error:
            raise UsageError(
                f"{error} Move or git-ignore what the job does not need, name the rest with --ship-also, "
                "or use the nodes' own files with --ship never."
            ) from None
        found = [self.versions.entry(path, status) for path, status in listing.files.items()]
        keys = self.versions.keys & listing.unvouched
        entries = [entry for entry in found if entry and entry.path not in keys]
        stand_ins = self._stand_ins(outputs, entries)
        sources = {entry.path: outputs[entry.path] for entry in stand_ins if entry.is_file}
        entries += stand_ins
        used = {*listing.files, *sources.values()}
        self.versions.seen = {path: seen for path, seen in self.versions.seen.items() if path in used}
        self.remember_versions()
        outside = []
        if wishes.script and main is None and not wishes.is_command and os.path.isfile(script):
            entry = Versions("/", {}).entry(script, os.stat(script))
            outside = [os.path.abspath(script), entry.version] if entry else []
        credentials = sorted({*listing.credentials, *keys})
        return Manifest(
            entries, packed(entries), credentials, listing.left_out, listing.environments, outside, sources
        )

    def remember_versions(self) -> None:
        if self.versions.changed:
            self.versions.changed = False
            with contextlib.suppress(OSError):  # it only saves time
                save(os.path.join(self._folder, "seen.json"), self.versions.seen)

    def _stand_ins(self, outputs: dict[str, str], entries: list[Entry]) -> list[Entry]:
        """Gives entries to the outputs that lie aside, and to their folders, where the place is free."""
        taken, added = {entry.path: entry.version for entry in entries}, list[Entry]()
        for path, file in outputs.items():
            folders = list(itertools.accumulate(path.split("/")[:-1], os.path.join))
            if path == file or path in taken or any(taken.get(it, FOLDER) != FOLDER for it in folders):
                continue
            if entry := self.versions.entry(file, os.lstat(os.path.join(self.root, file))):
                new = [Entry(it, FOLDER, 0o755, 0, 0) for it in folders if it not in taken]
                added += [*new, entry._replace(path=path)]
                taken |= {it.path: it.version for it in added[-len(new) - 1 :]}
        return added

    def _inside(self, path: str) -> str | None:
        """Gives the path from the root, or None if it lies elsewhere. Its last part may be a link."""
        whole = os.path.abspath(path)
        real = os.path.join(os.path.realpath(os.path.dirname(whole)), os.path.basename(whole))
        inside = next((it for it in (real, whole) if is_within(it, self.root)), None)
        return None if inside is None else inside[len(self.root) :].lstrip("/")

    def _of_project(self, path: str) -> str | None:
        """Does the same, but counts a Python environment as lying elsewhere."""
        inside = self._inside(path)
        folders = itertools.accumulate((inside or "").split("/")[:-1], os.path.join)
        return None if any(is_environment(self.root, folder) for folder in folders) else inside

    def _named(self, cwd: str, path: str) -> str:
        whole = os.path.join(cwd, os.path.expanduser(path))
        if not os.path.exists(whole):
            raise UsageError(f"--ship-also names {path}, and there is no such file in {cwd}. Check the path.")
        if (inside := self._inside(whole)) is None:
            raise UsageError(
                f"--ship-also names {path}, which is outside the project {self.root}. "
                "Make a link to it in the project, and name that."
            )
        return inside


def _plain(name: str) -> str:
    return "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name[:30])


def _machine() -> str:
    """Names this account's state folder, for good."""
    link = os.path.join(state_folder("shipped"), "name")
    with contextlib.suppress(FileExistsError):
        os.symlink(os.urandom(8).hex(), link)
    return os.readlink(link)
