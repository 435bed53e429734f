"""Submits each agent as a job, through a command in the style of Kaldi's run.pl, queue.pl and slurm.pl.

Such a command joins its words into a shell line without escaping them. So it is given only plain
words: the relative names of a log and of a script, in a private folder that the nodes share.
"""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator

from rankrun._base.errors import StartError
from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.dial_back import DialBack, Launch


def transport(request: AgentRequest) -> Transport:
    cure = "Check --cmd, and that the nodes share the working folder."
    return DialBack(request, _launches, cure=cure, noise="^#")  # Kaldi's logs have a head and a foot


def _launches(request: AgentRequest, ticket: dict[str, str]) -> Iterator[Launch]:
    exports = [f"export {name}={shlex.quote(value)}" for name, value in ticket.items()]
    script = "\n".join([*exports, bootstrap.dialling_back(request.options, "$1"), ""])
    try:
        folder = tempfile.mkdtemp(prefix=".rankrun-", dir=os.getcwd())
        request.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with open(os.open(os.path.join(folder, "agent.sh"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(os.fsencode(script))
    except OSError as error:
        raise StartError(
            f"its job script cannot be written in the working folder ({error.strerror}). "
            "Run from a folder that you can write in."
        ) from None
    name = os.path.basename(folder)
    # Not one array job, whose command would tell of a failure only when all its jobs have ended.
    for node in range(len(request.hosts)):
        log = f"{name}/{node}.log"
        argv = [*request.launcher, log, "sh", f"{name}/agent.sh", str(node)]
        yield Launch([node], argv, log=os.path.abspath(log), script_log=log)
