"""The shell script that starts an agent on a node, and what its last line means.

The shell stays as the agent's parent and always ends well, so that one agent's end never makes srun or
mpirun kill the rest. It reports that end on one line, which names the node, since launchers mix
the output of their tasks. The script has no line break, which csh would refuse in a remote command.
"""

import os
import re
import shlex
import sys
from typing import NamedTuple

from rankrun._base import install
from rankrun._base.version import __version__
from rankrun._environ.gpus import LISTS
from rankrun._model.options import Options

_ENDED = re.compile(r"rankrun-agent-ended (\d{1,9}) (\d{1,3})(.*)")
_OTHER_VERSION = re.compile(r"^rankrun-version (\S+)$", re.MULTILINE)

# The empty entry is the login's folder. What is added is where the driver has rankrun from.
_IMPORT = (
    "import sys; sys.path[:] = filter(None, [*sys.path, sys.argv.pop(1)]); import rankrun._base.version as v"
)
_CHECK = f'{_IMPORT}; v.__version__ == "{__version__}" or sys.exit("rankrun-version " + v.__version__); '
_START = "from rankrun._boot import main; main()"


class Ended(NamedTuple):
    node: int
    status: int
    words: str


def script(options: Options, node: str, way: str) -> str:
    """`node` and `way` are shell text: the node's number, and the agent's arguments."""
    code = _CHECK + _counting(options) + _START
    words = [interpreter(options), "-c", code, "" if options.python else install.HOME, "agent"]
    if options.envfile:
        words = [*_sourcing_if_needed(os.path.abspath(options.envfile)), *words]
    return (
        f"trap : HUP INT QUIT TERM USR1 USR2; node={node}; "
        f"said=$(exec 2>&1; exec {shlex.join(words)} {way}); "
        r'status=$?; [ $status = 0 ] || printf "\nrankrun-agent-ended %s %s %s\n" "$node" $status '
        r'"$(printf %s "$said" | tail -c 2000 | tr "\n" "\037")" >&2; exit 0'
    )


def _counting(options: Options) -> str:
    if not isinstance(kind := options.nproc_per_node, str) or kind == "cpu":
        return ""
    lists = {name: value for name, value in (options.env or {}).items() if name in LISTS}
    return (
        f"from rankrun._environ.accelerators import count_for_driver as count; count({kind!a}, {lists!a}); "
    )


def _sourcing_if_needed(file: str) -> list[str]:
    """The words before the agent's. It sources the file again, from the same variables, and judges it."""
    from rankrun._agent import envfile

    text = (
        f'"$2" -c {shlex.quote(_IMPORT)} "$5" 2>/dev/null && exec "${{@:2}}"; '
        'cd "$1"; _rankrun_agent=("${@:2}"); set --; exec 18< <(command -p env -0); '
        f"{{ {envfile.SOURCE}; }} 17>/dev/null 18<&-; "
        f'{envfile.LOGIN_VARIABLE}=18 exec "${{_rankrun_agent[@]}}"'
    )
    return ["bash", "-c", text, envfile.own_name(file), os.getcwd()]


def interpreter(options: Options) -> str:
    python = options.python or sys.executable
    return os.path.abspath(python) if os.sep in python else python


def ended_in(text: str) -> Ended | None:
    match = _ENDED.search(text)
    return Ended(int(match[1]), int(match[2]), match[3].replace("\x1f", "\n").strip()) if match else None


def diagnosis(ended: Ended, options: Options) -> str:
    python = interpreter(options)
    if options.envfile:
        from rankrun._agent import envfile

        ended = ended._replace(words=envfile.readable(ended.words, os.path.abspath(options.envfile)))
    if match := _OTHER_VERSION.search(ended.words):
        return (
            f"it has rankrun {match[1]}, and this machine has {__version__}. "
            f"Install the same version there, for {python}."
        )
    if "No module named 'rankrun" in ended.words:
        return (
            f"{python} cannot import rankrun there. Install it for that interpreter, "
            "name another with --python, or set up the environment with --envfile."
            + (f"\n{ended.words}" if options.envfile else "")
        )
    if ended.status in (126, 127):
        return (
            f"the interpreter {python} is missing there, or does not start. "
            f"Name the node's own with --python, or set up its environment with --envfile.\n{ended.words}"
        )
    if ended.status > 128:
        return f"rankrun's agent there was killed by signal {ended.status - 128}."
    if ended.words.startswith(("it ", "the ")):
        return ended.words  # the agent's own explanation
    return f"rankrun's agent there ended with status {ended.status}.\n{ended.words}".strip()
