"""Says which files are the project. Git is asked, since no copy of its rules would match them all."""

import os
import stat
import subprocess
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.text import amount
from rankrun._shipping.checkout import git_environment
from rankrun._shipping.credentials import is_credential
from rankrun._shipping.entries import (
    OTHER_VERSIONS,
    is_environment,
    is_made_anew,
    is_portable,
    listing_of,
    load,
    never_travels,
    walk,
)
from rankrun._shipping.root import LEDGER, is_within

MOST_BYTES = 10**9
MOST_FILES = 100_000

_METADATA = (".egg-info", ".dist-info")  # of the installed project. Python would find an emptied one first
_NAMED_FOLDERS = 5


class TooLarge(UsageError):
    """The project is past a limit. The text names its largest folders."""


class Listing(NamedTuple):
    """All paths are from the project's folder."""

    files: dict[str, os.stat_result]  # with the links and the folders
    unvouched: set[str]  # those of them that git does not track, and that nobody has named
    credentials: list[str]  # left out for their names
    left_out: list[str]  # all else that lies beside the files
    environments: list[str]  # the Python environments among that


def list_project(
    root: str,
    cwd: str,
    *,
    main: str = "",
    also: Collection[str] = (),
    outputs: Collection[str] = (),
    most_bytes: float = MOST_BYTES,
) -> Listing:
    """Lists a project. Raises UsageError or OSError. Only `root` and `cwd` are absolute.

    main     the program's script. If git ignores its whole folder, that counts as outside git
    also     files and folders that are listed in any case. A link among them stands for its target
    outputs  files that are listed in any case, if they are there

    What `also` and `outputs` name does not count toward the limits.
    """
    here = _relative(cwd, root)
    given = load(os.path.join(root, LEDGER)).get("known", ())
    lister = _Lister(root, {*outputs, *given}, also)
    lister.add_tree("")
    own = os.path.dirname(main) if main else here
    if own and not any(is_within(path, own) for path in lister.files):
        lister.add_plain(own)
    lister.check_limits(most_bytes)
    lister.add_named([*also, *filter(None, [main])])
    lister.add_surroundings(here)
    lister.add_outputs()
    lister.unvouched -= set(given)
    return Listing(
        lister.files,
        lister.unvouched,
        sorted(lister.credentials - lister.files.keys()),
        sorted(lister.left_out - lister.files.keys()),
        lister.environments,
    )


class _Lister:
    def __init__(self, root: str, outputs: set[str], also: Collection[str]) -> None:
        self.files: dict[str, os.stat_result] = {}
        self.unvouched: set[str] = set()
        self.credentials: set[str] = set()
        self.left_out: set[str] = set()
        self.environments: list[str] = []
        self._root, self._outputs = root, outputs
        self._named = tuple(os.path.join(path, "") for path in also)
        self._is_home = is_within(os.path.realpath(os.path.expanduser("~")), root)
        self._skipped: dict[str, bool] = {"": False}
        self._real: dict[str, bool] = {"": True}
        self._sizes: dict[str, int] = {}  # of the files that count toward the limits

    def add_tree(self, folder: str) -> None:
        if not os.path.exists(os.path.join(self._root, folder, ".git")):
            return self.add_plain(folder)
        prefix = os.path.join(folder, "")
        for path, is_tracked in _ask_git(os.path.join(self._root, folder)):
            parent, _, name = (path := prefix + path.rstrip("/")).rpartition("/")
            if not is_tracked and (self._is_skipped(parent) or never_travels(name)):
                continue
            if not (self._is_real(parent) and (status := self._status(path))):
                continue
            if stat.S_ISDIR(status.st_mode):  # a submodule, or a repository of its own
                if is_tracked or not self._is_skipped(path):
                    self.add_tree(path)
            else:
                self._add(path, status, is_tracked)

    def add_plain(self, folder: str) -> None:
        repositories = []

        def skip(path: str) -> bool:
            if self._is_skipped(path):
                return True
            if os.path.exists(os.path.join(self._root, path, ".git")):
                repositories.append(path)
            return path in repositories[-1:]

        for path, status in walk(self._root, folder, skip):
            self._add(path, status, is_tracked=False)
        for path in repositories:
            self.add_tree(path)

    def add_named(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._add_parents(path)
            if path:
                self.files[path] = os.stat(os.path.join(self._root, path))
            for inner, status in walk(self._root, path):
                self.files[inner] = status
                self.unvouched.discard(inner)
            self.unvouched.discard(path)

    def add_surroundings(self, here: str) -> None:
        """Adds the folders that a program may expect to write into, and notes what stays behind."""
        for path in [*self.files, os.path.join(here, "-")]:
            self._add_parents(path)
        folders = ["", *(path for path, status in self.files.items() if stat.S_ISDIR(status.st_mode))]
        for folder in folders:
            for found in listing_of(os.path.join(self._root, folder)):
                path = f"{folder}/{found.name}" if folder else found.name
                if path in self.files or never_travels(found.name):
                    continue
                if not found.is_dir(follow_symlinks=False):
                    (self.credentials if self._is_secret(path) else self.left_out).add(path)
                elif is_environment(self._root, path):
                    self.environments.append(path)
                elif path.endswith(_METADATA):
                    self.add_named([path])
                elif not self._is_skipped(path) and os.access(found.path, os.R_OK):
                    with os.scandir(found.path) as inner:
                        is_empty = next(inner, None) is None
                    # Deeper down, an emptied folder could pass for the latest checkpoint.
                    if is_empty or folder in ("", here):
                        self.files[path] = found.stat()
                    if not is_empty:
                        self.left_out.add(path + "/")

    def add_outputs(self) -> None:
        for path in self._outputs:
            if is_within(path, OTHER_VERSIONS) or not self._is_real(os.path.dirname(path)):
                continue
            if status := self._status(path):
                self._add_parents(path)
                if path not in self.files:
                    self.files[path] = status
                    self.unvouched.add(path)

    def check_limits(self, most_bytes: float = MOST_BYTES) -> None:
        too_many = len(self._sizes) > MOST_FILES
        if not too_many and sum(self._sizes.values()) <= most_bytes:
            return
        shares: Counter[str] = Counter()
        for path, size in self._sizes.items():
            top, slash, _ = path.partition("/")
            shares[top + slash] += 1 if too_many else size
        spell = "{:,} files".format if too_many else amount
        largest = ", ".join(f"{name} ({spell(share)})" for name, share in shares.most_common(_NAMED_FOLDERS))
        limit = f"{MOST_FILES:,} files" if too_many else amount(MOST_BYTES)
        raise TooLarge(
            f"the project {self._root} has over {limit}, which is too much to copy unasked. "
            f"The largest parts{' so far' * too_many} are {largest}."
        )

    def _add(self, path: str, status: os.stat_result, is_tracked: bool) -> None:
        if not (is_tracked or stat.S_ISDIR(status.st_mode)):
            if self._is_home and path.startswith("."):
                return
            if is_credential(path):
                return self.credentials.add(path)
            self.unvouched.add(path)
        self.files[path] = status
        if not (stat.S_ISDIR(status.st_mode) or path in self._outputs or f"{path}/".startswith(self._named)):
            self._sizes[path] = status.st_size
            if len(self._sizes) > MOST_FILES:
                self.check_limits()

    def _is_secret(self, path: str) -> bool:
        return is_credential(path) and not (self._is_home and path.startswith("."))

    def _add_parents(self, path: str) -> None:
        while (path := path.rpartition("/")[0]) and not (
            path in self.files and stat.S_ISDIR(self.files[path].st_mode)
        ):
            self.files[path] = os.stat(os.path.join(self._root, path))

    def _status(self, path: str) -> os.stat_result | None:
        try:
            status = os.lstat(f"{self._root}/{path}")
        except (FileNotFoundError, NotADirectoryError):  # git lists a deleted file until that is committed
            return None
        return status if is_portable(status) else None

    def _is_real(self, folder: str) -> bool:
        """Says that no link leads to the folder. Git lists the files of one that a link has replaced."""
        if folder not in self._real:
            is_link = os.path.islink(os.path.join(self._root, folder))
            self._real[folder] = not is_link and self._is_real(os.path.dirname(folder))
        return self._real[folder]

    def _is_skipped(self, folder: str) -> bool:
        """Says whether the folder is or lies in an environment, a cache, or an account's settings."""
        if folder not in self._skipped:
            parent, name = os.path.split(folder)
            self._skipped[folder] = (
                self._is_skipped(parent)
                or folder == OTHER_VERSIONS
                or name == ".cache"
                or never_travels(name)
                or (self._is_home and folder.startswith("."))
                or is_made_anew(self._root, folder)
            )
        return self._skipped[folder]


def _relative(path: str, root: str) -> str:
    return "" if path == root else os.path.relpath(path, root)


def _ask_git(folder: str) -> list[tuple[str, bool]]:
    """Gives each path that git does not ignore, and whether it is tracked."""
    argv = ["git", "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard"]
    env = git_environment()
    try:
        done = subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        problem = os.fsdecode(done.stderr).strip() if done.returncode else None
    except OSError as error:
        problem = f"git did not start ({error.strerror})"
    if problem is not None:
        raise UsageError(
            f"only git can say which files of {folder} are ignored, and it failed. "
            f"Make `git status` work there.\n{problem}"
        )
    return [(line[2:], line[0] != "?") for line in os.fsdecode(done.stdout).split("\0") if line]
