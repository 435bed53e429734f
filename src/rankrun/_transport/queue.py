"""Submits each agent as a job, through a command in the style of Kaldi's run.pl, queue.pl and slurm.pl.

Such a command joins its words into a shell line without escaping them. So it is given only plain
words: the relative names of a log and of a script, in a private folder that the nodes share.
"""

import os
import shlex
import shutil
import tempfile

from rankrun._transport.dial_back import DialBack
from rankrun._wire.secret import TICKET_VARIABLE


class Queue(DialBack):
    launcher = ""
    cure = "Check --cmd, and that the nodes share the working folder."

    _folder = ""

    def close(self) -> None:
        super().close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _submit(self) -> None:
        ticket = f"export {TICKET_VARIABLE}={shlex.quote(self._door.ticket.written())}"
        try:
            self._folder = tempfile.mkdtemp(prefix=".rankrun-", dir=os.getcwd())
            fd = os.open(os.path.join(self._folder, "agent.sh"), os.O_WRONLY | os.O_CREAT, 0o600)
            with open(fd, "wb") as file:
                file.write(os.fsencode(f"{ticket}\n{self._script('$1')}\n"))
        except OSError as error:
            why = f"its job script cannot be written in the working folder ({error.strerror})."
            return self._lose_all(range(len(self._hosts)), f"{why} Run from a folder that you can write in.")
        folder = os.path.basename(self._folder)
        # Not one array job, whose command would tell of a failure only when all its jobs have ended.
        for node in range(len(self._hosts)):
            self._carry([node], [*self._words, f"{folder}/{node}.log", "sh", f"{folder}/agent.sh", str(node)])

    def _said(self, node: int) -> str:
        try:
            with open(os.path.join(self._folder, f"{node}.log"), "rb") as file:
                log = file.read()[-8192:].decode(errors="replace")
        except OSError:
            log = ""
        return "\n".join(line for line in f"{log}\n{super()._said(node)}".split("\n") if line[:1] != "#")
