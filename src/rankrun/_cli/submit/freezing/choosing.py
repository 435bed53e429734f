"""Says which files a job is to read as they were at submit: its code and its configuration, and no data.

To freeze a file that another program will write, such as a checkpoint's state, would be worse than to miss a
configuration. So a file that git does not vouch for must look like one by its place as well as by its name.
"""

import math
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._cli.submit.freezing.snapshot import CODE, CONFIGS, key_for
from rankrun._model.program import Program
from rankrun._shipping.credentials import is_credential
from rankrun._shipping.listing import MOST_FILES, list_project
from rankrun._shipping.root import is_within, project_root

MOST_FROZEN = 20_000
_MOST_BYTES = 200 * 10**6
_LARGEST_CONFIG = 10**6
_LARGEST_FOLDER = 5_000  # entries, past which a folder is taken for data when all cannot be listed
_CONFIG_FOLDER = re.compile(r"(^|/)([^/]*[-_])?(conf|config|configuration|cfg)s?/", re.IGNORECASE)
_CONFIG_NAME = re.compile(r"conf|cfg", re.IGNORECASE)
_ONLY_READ = re.compile(r"(?m)(^|\s)(#.*|--?[\w-]*(conf|cfg)[\w-]*[= ]+\S+)")  # a comment, or --config a.yaml


class Chosen(NamedTuple):
    root: str
    files: dict[str, bool]  # by real path, with whether the job still finds the file once it is deleted
    notes: list[str]  # on what is left out


def choose(program: Program, envfile: str | None, cwd: str) -> Chosen:
    """Takes the files in the order of their importance, up to the limits."""
    root = project_root(cwd)
    script = os.path.join(cwd, program.target) if program.kind == "script" else ""
    named = {path: words for path, words in _named(program, cwd) if _is_users(path, root)}
    wanted = {script: True} if os.path.isfile(script) else {}
    wanted |= {path: True for path in [os.path.join(cwd, envfile or "")] if _is_users(path, root)}
    wanted |= {path: True for path, words in named.items() if _is_for_freezing(path, words)}
    # A script imports what lies beside it, even where git ignores that or it is in another project.
    homes = {
        os.path.dirname(os.path.realpath(path)): None
        for path in wanted
        if path.endswith(CODE) or path == script
    }
    homes |= {os.path.realpath(script): None} if os.path.isdir(script) else {}
    for home in homes:
        wanted |= dict.fromkeys(_code_in(home, packages_only=True), True)
    notes = [
        f"{path} replaces PYTHONPATH, so the Pythons that it starts will not run the frozen code. "
        "Add to it, as in PYTHONPATH=$PYTHONPATH:src."
        for path in named
        if program.kind == "command" and path in wanted and _replaces_path(path)
    ]
    others = [project_root(home) for home in homes if not is_within(home, root)]
    for project in dict.fromkeys([root, *(one for one in others if os.path.exists(f"{one}/.git"))]):
        try:
            listed = _listed(project, cwd if project == root else project, set(map(key_for, named)))
        except (UsageError, OSError) as error:
            listed = dict.fromkeys(_code_in(project, packages_only=False), True)
            why = str(error).partition(", which is too much")[0].partition("\n")[0].rstrip(".")
            notes.append(f"only the nearest Python files and the named ones are frozen, since {why}.")
        wanted |= {path: outlasts for path, outlasts in listed.items() if path not in wanted}
    words = _shell_words(program, [path for path in named if path in wanted])
    if spared := [path for path in wanted if path.endswith(CONFIGS) and os.path.basename(path) in words]:
        wanted = {path: outlasts for path, outlasts in wanted.items() if path not in spared}
        names = ", ".join(sorted(set(map(os.path.basename, spared))))
        notes.append(f"the shell script may write {names}, which is therefore not frozen.")
    files, left_out = _within_limits(wanted)
    if left_out:
        notes.append(
            f"{len(left_out):,} files, such as {left_out[0]}, are not frozen: a snapshot holds "
            f"{MOST_FROZEN:,} files and {_MOST_BYTES // 10**6} MB. Edits to those will reach the job."
        )
    return Chosen(root, files, notes)


def _named(program: Program, cwd: str) -> Iterator[tuple[str, str]]:
    """Yields what may be a path, as in `run.py`, `--config=a.yaml` and `@b.cfg`, with the words for it."""
    words = [program.target] * (program.kind == "command") + program.args
    for before, word in zip(["", *words], words, strict=False):
        flag = before if before.startswith("-") and "=" not in before else ""
        for text in {word, word.partition("=")[2], word.removeprefix("@")}:
            yield os.path.join(cwd, text), f"{flag} {word}"


def _shell_words(program: Program, named: list[str]) -> set[str]:
    """Gives the names in a command's shell scripts. No patch sees what sed or cp does to those files."""
    if program.kind != "command":
        return set()
    texts = [word for word in program.args if " " in word]  # as after -c
    for path in named:
        if not path.endswith(CODE + CONFIGS):
            with open(path, "rb") as file:
                texts.append(os.fsdecode(file.read()))
    return set(re.split(r"[\s/'\"=<>;|&(){}]+", _ONLY_READ.sub("", "\n".join(texts))))


def _replaces_path(script: str) -> bool:
    with open(script, "rb") as file:
        return not script.endswith(CODE) and bool(
            re.search(rb"(?m)^[^#\n]*\bPYTHONPATH=(?!.*PYTHONPATH)", file.read())
        )


def _is_users(path: str, root: str) -> bool:
    """A file of the system's may differ from node to node."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    return is_within(os.path.realpath(path), root) or os.stat(path).st_uid == os.geteuid()


def _is_for_freezing(path: str, words: str) -> bool:
    """Judges a file that the command names."""
    if path.endswith((*CODE, ".sh", ".bash")):
        return True
    if path.endswith(CONFIGS):
        is_state = path.endswith(".json") and not _CONFIG_NAME.search(words)
        return not (is_state or is_credential(path)) and os.path.getsize(path) <= _LARGEST_CONFIG
    with open(path, "rb") as file:
        return file.read(3) in (b"#!/", b"#! ")


def _listed(root: str, cwd: str, named: set[str]) -> dict[str, bool]:
    listing = list_project(root, cwd, most_bytes=math.inf)
    paths = sorted(listing.files, key=lambda path: path.count("/"))
    paths = [path for path in paths if not stat.S_ISDIR(listing.files[path].st_mode)]
    sources = {
        os.path.dirname(path) for path in paths if path.endswith(CODE) or path not in listing.unvouched
    }
    found = dict.fromkeys((path for path in paths if path.endswith(CODE)), True)
    for path in paths:
        if path.endswith(CONFIGS) and listing.files[path].st_size <= _LARGEST_CONFIG:
            folder, name = os.path.split(path)
            is_likely = folder in sources and (not name.endswith(".json") or _CONFIG_NAME.search(name))
            is_likely = is_likely or os.path.join(root, path) in named
            if path not in listing.unvouched or is_likely or _CONFIG_FOLDER.search(path):
                found[path] = path not in listing.unvouched
    return {os.path.join(root, path): outlasts for path, outlasts in found.items()}


def _code_in(top: str, *, packages_only: bool) -> Iterator[str]:
    """Yields Python files, the nearest first. It passes over environments and large folders."""
    folders, seen = deque([top]), 0
    while folders and seen < MOST_FILES:
        folder = folders.popleft()
        try:
            with os.scandir(folder) as found:
                limit = MOST_FILES if folder == top else _LARGEST_FOLDER
                entries = [entry for entry, _ in zip(found, range(limit), strict=False)]
        except OSError:
            continue
        seen += len(entries)
        if folder != top and {entry.name for entry in entries} & {"pyvenv.cfg", "conda-meta"}:
            continue
        yield from (entry.path for entry in entries if entry.name.endswith(CODE))
        if len(entries) < limit:
            inner = (one for one in entries if one.name.isidentifier() and one.is_dir(follow_symlinks=False))
            folders += (
                one.path for one in inner if not packages_only or os.path.exists(f"{one.path}/__init__.py")
            )


def _within_limits(wanted: dict[str, bool]) -> tuple[dict[str, bool], list[str]]:
    files: dict[str, bool] = {}
    left_out, room = [], _MOST_BYTES
    for path, key, size in _readable(wanted):
        if key in files:
            continue
        if size > room or len(files) >= MOST_FROZEN:
            left_out.append(key)
        else:
            files[key], room = wanted[path], room - size
    return files, left_out


def _readable(paths: Iterable[str]) -> Iterator[tuple[str, str, int]]:
    """Yields each file's path, key and size. A link has two keys, since its target may be opened too."""
    folders: dict[str, str] = {}
    for path in paths:
        folder, name = os.path.split(path)
        if folder not in folders:
            folders[folder] = key_for(os.path.join(folder, ""))
        try:
            found = os.stat(path)
        except OSError:
            continue
        if stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK):
            yield path, folders[folder] + name, found.st_size
            if os.path.islink(path):
                yield path, os.path.realpath(path), found.st_size
