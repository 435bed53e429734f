"""Writes the shell script that starts an agent on a node, and reads the line that tells how it ended.

The shell stays as the agent's parent and always ends well, so that one agent's end never makes srun or
mpirun kill the rest. It reports that end on one line, which names the node, since launchers mix
the output of their tasks. The script has no line break, which csh would refuse in a remote command.
"""

import os
import re
import shlex
import sys
from typing import NamedTuple

from rankrun import _boot
from rankrun._base import install
from rankrun._base.errors import AGENT_EXPLAINED
from rankrun._base.version import __version__
from rankrun._environ.gpus import LISTS
from rankrun._model.options import Options

_ENDED = re.compile(r"rankrun-agent-ended (\d{1,9}) (\d{1,3})(.*)")
_NO_RANKRUN = re.compile(r"No module named 'rankrun|cannot import name '__version__' from 'rankrun'")
_OTHER_RANKRUN = 76  # the exit status of _CHECK, whose last word is then the node's version

# The empty entry is the login's folder. What is added is where the driver has rankrun from.
_IMPORT = (
    "import sys; sys.path[:] = filter(None, [*sys.path, sys.argv.pop(1)]); "
    "from rankrun import __version__ as version"
)
# Any release may run this, so it relies on no private name before the version has matched.
_CHECK = (
    'version == "{version}" and getattr(__import__("rankrun._boot")._boot, "build", str)() == "{build}" '
    'or sys.exit(print("", version) or {status}); '
)
_START = "from rankrun._boot import main; main()"


class Ended(NamedTuple):
    node: int
    status: int
    words: str  # the last that the agent printed


def over_stdio(options: Options) -> str:
    """Returns the script for an agent whose line to the driver is the script's standard streams."""
    # They move to 3 and 4 first, so that nothing else can read or write them.
    return "exec 3<&0 4>&1 </dev/null; " + _script(options, "0", "login 3 4")


def dialling_back(options: Options, node: str) -> str:
    """Returns the script for an agent that has a ticket. `node` is shell text for its number, such as $1."""
    return _script(options, node, 'dial "$node"' + " mpi" * options.mpi_ranks)


def _script(options: Options, node: str, arguments: str) -> str:
    check = _CHECK.format(version=__version__, build=_boot.build(), status=_OTHER_RANKRUN)
    code = f"{_IMPORT}; {check}{_counting(options)}{_START}"
    words = [_interpreter(options), "-c", code, "" if options.python else install.HOME, "agent"]
    if options.envfile:
        words = [*_sourcing_if_needed(os.path.abspath(options.envfile)), *words]
    return (
        f"trap : HUP INT QUIT TERM USR1 USR2; node={node}; "
        f"said=$(exec 2>&1; exec {shlex.join(words)} {arguments}); "
        r'status=$?; [ $status = 0 ] || printf "\nrankrun-agent-ended %s %s %s\n" "$node" $status '
        r'"$(printf %s "$said" | tail -c 2000 | tr "\n" "\037")" >&2; exit 0'
    )


def _counting(options: Options) -> str:
    """Returns the code that counts the node's devices for --nproc-per-node, if it asks for that."""
    if not isinstance(kind := options.nproc_per_node, str) or kind == "cpu":
        return ""
    lists = {name: value for name, value in (options.env or {}).items() if name in LISTS}
    return f"from rankrun._environ.devices import count_for_driver as count; count({kind!a}, {lists!a}); "


def _sourcing_if_needed(file: str) -> list[str]:
    """Returns words to put before the agent's, which source the file if rankrun cannot be imported without.

    The agent sources it again for the ranks, from the login's variables, and judges its complaints then.
    """
    from rankrun._agent import envfile

    # $0 is the file, $1 the folder, and the agent's words follow: $2 is its Python and $5 rankrun's home.
    # Descriptor 18 keeps the login's variables for the agent, and 17 takes SOURCE's notes of failures.
    text = (
        f'"$2" -c {shlex.quote(_IMPORT)} "$5" 2>/dev/null && exec "${{@:2}}"; '
        'cd "$1"; _rankrun_agent=("${@:2}"); set --; exec 18< <(command -p env -0); '
        f"{{ {envfile.SOURCE}; }} 17>/dev/null 18<&-; "
        f'{envfile.LOGIN_VARIABLE}=18 exec "${{_rankrun_agent[@]}}"'
    )
    return ["bash", "-c", text, envfile.own_name(file), os.getcwd()]


def _interpreter(options: Options) -> str:
    python = options.python or sys.executable
    return os.path.abspath(python) if os.sep in python else python


def ended_in(text: str) -> Ended | None:
    match = _ENDED.search(text)
    return Ended(int(match[1]), int(match[2]), match[3].replace("\x1f", "\n").strip()) if match else None


def diagnosis(ended: Ended, options: Options) -> str:
    """Says in a clause why the agent ended, with the cure."""
    python = _interpreter(options)
    if options.envfile:
        from rankrun._agent import envfile

        ended = ended._replace(words=envfile.readable(ended.words, os.path.abspath(options.envfile)))
    if ended.status == AGENT_EXPLAINED and ended.words:
        return ended.words
    if ended.status == _OTHER_RANKRUN and ended.words:
        if (version := ended.words.split()[-1]) == __version__:
            return (
                f"its rankrun is another build of {__version__}, with other messages. "
                f"Install the same one there, for {python}."
            )
        return (
            f"it has rankrun {version}, and this machine has {__version__}. "
            f"Install the same version there, for {python}."
        )
    if _NO_RANKRUN.search(ended.words):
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
    return f"rankrun's agent there ended with status {ended.status}.\n{ended.words}".strip()
