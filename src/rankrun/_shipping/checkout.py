"""Asks git which commit a project is at, beside the job that wants to know.

In a huge repository or on a stalled file server git takes long. So nothing waits for it: what it has not
said when the job ends is unknown.
"""

import contextlib
import os
import signal
import subprocess
import threading
from typing import ClassVar, NamedTuple

from rankrun._shipping.root import project_root

_OF_A_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
# These keep git from locking the index, from starting a daemon, and from fetching for a partial clone.
_STATUS = "--no-optional-locks -c core.fsmonitor= status --porcelain=v2 --branch --untracked-files=no"
_STATUS += " --no-ahead-behind --no-renames"
_QUICK = 0.05  # seconds, after which the commit is asked for by itself
_LONGEST = 30.0  # a later answer would not be one about the job's start
_DYING_TIME = 0.05


class Checkout(NamedTuple):
    commit: str | None = None
    dirty: bool | None = None  # a tracked file differs from the commit


def git_environment() -> dict[str, str]:
    """Leaves out what, inside a hook, names the hook's repository, which may not be this one."""
    return {name: value for name, value in os.environ.items() if name not in _OF_A_REPOSITORY}


class CheckoutProbe:
    """Begins to ask as it is made. `found` is what is known so far."""

    # Set in a process that runs a copy of the project, or frozen code, by whoever made that.
    given: ClassVar[Checkout | None] = None

    def __init__(self, folder: str | None) -> None:
        """Asks nothing without a folder."""
        self.found = self.given or Checkout()
        self._running: list[subprocess.Popen[bytes]] = []
        self._stopped = False
        self._thread = threading.Thread(target=self._ask, args=(folder,), name="rankrun git", daemon=True)
        if folder and not self.given:
            with contextlib.suppress(RuntimeError):  # there is no thread left
                self._thread.start()

    def stop(self) -> Checkout:
        """Ends git, with whatever it has started. It never blocks."""
        self._stopped = True
        for git in list(self._running):
            if git.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(git.pid, signal.SIGKILL)
        return self.found

    def close(self, patience: float = 0.0) -> Checkout:
        """Gives git so many seconds more, ends it, and waits a moment for it to be gone."""
        if self._thread.is_alive():
            self._thread.join(patience)
            self.stop()
            self._thread.join(_DYING_TIME)
        return self.found

    def _ask(self, folder: str) -> None:
        with contextlib.suppress(OSError, subprocess.SubprocessError), contextlib.ExitStack() as children:
            root = project_root(os.path.realpath(folder))
            if not os.path.exists(os.path.join(root, ".git")):
                return
            status = self._start(_STATUS, root, children)
            try:
                answer = status.communicate(timeout=_QUICK)[0]
            except subprocess.TimeoutExpired:
                head = self._start("rev-parse --verify --quiet HEAD", root, children)
                self.found = Checkout(head.communicate(timeout=_LONGEST)[0].decode("latin-1").strip() or None)
                answer = status.communicate(timeout=_LONGEST)[0]
            lines = answer.decode("latin-1").splitlines()
            commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
            if status.returncode == 0 and commit.isalnum():  # before the first, it is "(initial)"
                self.found = Checkout(commit, not all(line.startswith("#") for line in lines))

    def _start(self, words: str, root: str, children: contextlib.ExitStack) -> "subprocess.Popen[bytes]":
        git = subprocess.Popen(
            ["git", *words.split()], cwd=root, env=git_environment(), start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        self._running.append(children.enter_context(git))
        children.callback(self.stop)
        if self._stopped:
            self.stop()
        return git
