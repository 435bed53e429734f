"""Makes small projects, and reads them back."""

import os
import subprocess
import textwrap
from pathlib import Path


def make(root, files, *, tracked=None):
    """Writes the files. With `tracked`, the folder becomes a git repository that has those."""
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    if tracked is not None:
        git(root, "init", "-q")
        git(root, "add", "-f", "--", *tracked)
    return root


def git(root, *words):
    subprocess.run(["git", *words], cwd=root, check=True, capture_output=True, timeout=60)


def sparse(file, size):
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:
        stream.truncate(size)


def contents(root):
    """The text of each file and the target of each link, but for git's and Python's own."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        for path in (Path(folder, name) for name in [*files, *folders]):
            if path.is_symlink() or path.is_file():
                found[str(path.relative_to(root))] = (
                    f"-> {os.readlink(path)}" if path.is_symlink() else path.read_text()
                )
    return found


def other_versions(root):
    """The files that could not take their places, by their host and path."""
    kept = contents(Path(root, "rankrun-versions"))
    return {path.partition("/")[2]: text for path, text in kept.items() if "/" in path}
