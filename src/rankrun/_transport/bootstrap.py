"""Writes the shell script that starts an agent on a node, and reads the line that tells how it ended.

The shell stays as the agent's parent and always ends well, so that one agent's end never makes srun or
mpirun kill the rest. It reports that end on one line, which names the node, since launchers mix
the output of their tasks. The script has no line break, which csh would refuse in a remote command.
"""

import functools
import os
import re
import shlex
import sys
from binascii import crc32
from typing import NamedTuple

from rankrun._base import install
from rankrun._base.errors import AGENT_EXPLAINED
from rankrun._environ.gpus import LISTS
from rankrun._model.options import Options
from rankrun._transport import bundle, stub

_ENDED = re.compile(r"rankrun-agent-ended (\d{1,9}) (\d{1,3})(.*)")
FAREWELL = "rankrun-agent-left"  # begins an usher's last line
_OLD_PYTHON = 76  # the exit status of _STUB, whose last line then has the version and the interpreter
_NODES_OWN = ("python3", "python")
_SHIELD = "trap : HUP INT QUIT TERM USR1 USR2"

# Any Python may run this, even 2.7. The empty entry of its path is the login's folder.
_STUB = (
    "import sys; sys.path[:] = filter(None, sys.path); sys.version_info < (3, 10) and "
    f'(sys.stderr.write(" ".join([sys.version.split()[0], sys.executable])), sys.exit({_OLD_PYTHON})); '
    'exec(sys.argv.pop(1).replace("@", chr(10))); load(*[sys.argv.pop(1) for _ in range(4)]); '
)
_START = "from rankrun._boot import main; main()"


class Ended(NamedTuple):
    node: int
    status: int
    words: str  # the last that the agent printed


def over_stdio(options: Options, *, in_image: bool = False) -> str:
    """Returns the script for an agent whose line to the driver is the script's standard streams.

    With `in_image`, the launcher starts the container of --image. Otherwise the script does.
    """
    if options.image and not in_image:
        return _in_container(over_stdio(options, in_image=True), options, "0")
    # They move to 3 and 4 first, so that nothing else can read or write them.
    return "exec 3<&0 4>&1 </dev/null; " + _script(options, "0", "login 3 4", "free")


def dialling_back(options: Options, node: str, *, in_image: bool = False) -> str:
    """Returns the script for an agent that has a ticket. `node` is shell text for its number, such as $1."""
    if options.image and not in_image:
        return _in_container(dialling_back(options, "$1", in_image=True), options, node)
    return _script(options, node, 'dial "$node"' + " mpi" * options.mpi_ranks, "held")


def for_login(script: str) -> str:
    """Returns the word that has any login's shell run the script."""
    quoted = shlex.quote(script).replace("!", r"'\!'")  # csh expands it even inside quotes
    return f"exec sh -c {quoted}"


def is_kept(options: Options) -> bool:
    """Says whether the script runs an usher for a kept agent. MPI's ranks always start cold."""
    return bool(options.keep_warm) and not options.mpi_ranks


def _script(options: Options, node: str, arguments: str, tenure: str) -> str:
    role, streams = "agent", "2>&1"
    if is_kept(options):
        setting = crc32(ascii([options.cmd, options.image, options.envfile]).encode())
        role, streams = "usher", "5>&2 2>&1"
        arguments += f" {options.keep_warm} {setting} {tenure}"
    pythons = _interpreters(options)
    # Only the driver's own interpreter is known to suit what lies beside the driver's rankrun.
    home = install.HOME if pythons[0] == sys.executable else ""
    code = f"{_STUB}{_counting(options)}{_START}"
    words = [*_first_of(pythons), "-c", code, _stub_text(), *bundle.build(), home, role]
    if options.envfile:
        words = [*_sourcing_if_needed(os.path.abspath(options.envfile), pythons[0]), *words]
    return _reporting(f"exec {streams}; exec {shlex.join(words)} {arguments}", node)


def _in_container(script: str, options: Options, node: str) -> str:
    from rankrun._transport.container.script import enclosing

    return "exec 5>&1 6>&2; " + _reporting(f"exec 2>&1; {_SHIELD}; {enclosing(script, options)}", node)


def _reporting(commands: str, node: str) -> str:
    return (
        f"{_SHIELD}; node={node}; said=$({commands}); "
        r'status=$?; [ $status = 0 ] || printf "\nrankrun-agent-ended %s %s %s\n" "$node" $status '
        r'"$(printf %s "$said" | tail -c 2000 | tr "\n" "\037")" >&2; exit 0'
    )


@functools.cache
def _stub_text() -> str:
    with open(stub.__file__, encoding="ascii") as file:
        code = re.sub(r'(?ms)^ *(""".*?"""|#[^\n]*)$', "", file.read())
    return "@".join(line.replace("    ", " ") for line in code.splitlines() if line)


def _interpreters(options: Options) -> list[str]:
    """Lists those to look for on a node, in order."""
    if python := options.python:
        return [os.path.abspath(python) if os.sep in python else python]
    return [*_NODES_OWN] if options.image else [sys.executable, *_NODES_OWN]


def _first_of(pythons: list[str]) -> list[str]:
    """Returns words that run the first of these that the node has."""
    if len(pythons) == 1:
        return pythons
    tries = [
        f'command -v {python} >/dev/null && exec {python} "$@"; ' for python in map(shlex.quote, pythons)
    ]
    return ["/bin/sh", "-c", "".join(tries) + "exit 127", "sh"]


def _counting(options: Options) -> str:
    """Returns the code that counts the node's devices for --nproc-per-node, if it asks for that."""
    if not isinstance(kind := options.nproc_per_node, str) or kind == "cpu":
        return ""
    lists = {name: value for name, value in (options.env or {}).items() if name in LISTS}
    return f"from rankrun._environ.devices import count_for_driver as count; count({kind!a}, {lists!a}); "


def _sourcing_if_needed(file: str, python: str) -> list[str]:
    """Returns words to put before the agent's, which source the file unless `python` has rankrun without.

    The agent sources it again for the ranks, from the login's variables, and judges its complaints then.
    A file that is not there may yet come with the project.
    """
    from rankrun._agent import envfile

    # $0 is the file, $1 the folder, $2 that Python, and the agent's words follow.
    # Descriptor 18 keeps the login's variables for the agent, and 17 takes SOURCE's notes of failures.
    probe = shlex.quote("import sys; sys.path[:] = filter(None, sys.path); import rankrun")
    text = (
        f'[ -r "$0" ] || exec "${{@:3}}"; "$2" -c {probe} 2>/dev/null && exec "${{@:3}}"; '
        'cd "$1" 2>/dev/null; _rankrun_agent=("${@:3}"); set --; exec 18< <(command -p env -0); '
        f"{{ {envfile.SOURCE}; }} 17>/dev/null 18<&-; "
        f'{envfile.LOGIN_VARIABLE}=18 exec "${{_rankrun_agent[@]}}"'
    )
    return ["bash", "-c", text, envfile.own_name(file), os.getcwd(), python]


def ended_in(text: str) -> Ended | None:
    match = _ENDED.search(text)
    return Ended(int(match[1]), int(match[2]), match[3].replace("\x1f", "\n").strip()) if match else None


def diagnosis(ended: Ended, options: Options) -> str:
    """Says in a clause why the agent ended, with the cure."""
    if options.envfile:
        from rankrun._agent import envfile

        ended = ended._replace(words=envfile.readable(ended.words, os.path.abspath(options.envfile)))
    if ended.status == AGENT_EXPLAINED and ended.words:
        return ended.words
    if options.image:
        from rankrun._transport.container import script

        if why := script.diagnosis(ended.status, ended.words, options):
            return why
    cure = "or set up its environment with --envfile."
    if options.envfile:
        cure = "or set it up in an --envfile that the node has before the project is shipped."
    if ended.status == _OLD_PYTHON and ended.words:
        version, _, python = ended.words.splitlines()[-1].partition(" ")
        return (
            f"its {python} is Python {version}, and rankrun needs 3.10 or later. "
            f"Name a newer one with --python, {cure}"
        )
    if ended.status in (126, 127):
        python, *others = _interpreters(options)
        nor = f", and there is no {' or '.join(others)} to take its place" if others else ""
        return (
            f"the interpreter {python} is missing there, or does not start{nor}. "
            f"Name the node's own with --python, {cure}\n{ended.words}"
        )
    if ended.status > 128:
        return f"rankrun's agent there was killed by signal {ended.status - 128}."
    return f"rankrun's agent there ended with status {ended.status}.\n{ended.words}".strip()
