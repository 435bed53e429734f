"""Works out the variables that all ranks of a node share."""

import functools
import os
from collections.abc import Callable

from rankrun._agent.children import Children
from rankrun._agent.streams import OutputPipe
from rankrun._environ import gpus, job_variables
from rankrun._wire.loop import Loop
from rankrun._wire.runtime import Environment

_HASH_SEED = "PYTHONHASHSEED"
_SHELL_OWN = ("_", "SHLVL")
_UNTRANSLATED = {"LANGUAGE": "C"}  # so that bash's complaints can be read


def compose(
    wanted: Environment,
    cwd: str,
    loop: Loop,
    children: Children,
    done: Callable[[dict[str, str]], object],
    failed: Callable[[str], object],
    note: Callable[[str], object],
) -> None:
    own = {} if wanted.inherit == "none" else job_variables.without_outer_job(_own(wanted))
    if wanted.inherit == "minimal":
        own = {**job_variables.minimal(own), **job_variables.of_mpi_task(own)}
    base = {**own, **wanted.forwarded}

    def finish(env: dict[str, str]) -> None:
        env = {**wanted.defaults, **env, **wanted.overrides}
        if env[_HASH_SEED] in ("", "random"):  # with these, each process would draw its own
            env[_HASH_SEED] = wanted.defaults[_HASH_SEED]
        try:
            chosen = gpus.narrowed(env, wanted.gpus) if wanted.gpus else {}
        except LookupError as error:
            failed(str(error))
        else:
            done(env | chosen)

    if wanted.envfile is None:
        return finish(base)
    _source(os.path.join(cwd, wanted.envfile), base, cwd, loop, children, finish, failed, note)


def _own(wanted: Environment) -> dict[str, str]:
    """Without the effects of a first sourcing, which would make `module load` do nothing the second time."""
    login = _login() if wanted.envfile else None
    # What the agent has since removed, such as its ticket, stays out.
    return {name: login[name] for name in login if name in os.environ} if login else dict(os.environ)


@functools.cache
def _login() -> dict[str, str]:
    from rankrun._agent.envfile import LOGIN_VARIABLE

    try:
        with open(int(os.environ.pop(LOGIN_VARIABLE)), "rb") as pipe:
            return _variables_in(pipe.read())
    except (KeyError, OSError):  # there was none, or a wrapper around the interpreter closed the pipe
        return {}


def _source(
    file: str,
    base: dict[str, str],
    cwd: str,
    loop: Loop,
    children: Children,
    done: Callable[[dict[str, str]], object],
    failed: Callable[[str], object],
    note: Callable[[str], object],
) -> None:
    from rankrun._agent import envfile

    if not os.access(file, os.R_OK) or os.path.isdir(file):
        failed(f"cannot read the --envfile {file}. Give a path that exists on every node.")
        return
    printed, errors, listing = streams = bytearray(), bytearray(), bytearray()
    pipes = [OutputPipe(loop, 0, stream.extend) for stream in streams]

    def sourced(code: int) -> None:
        for pipe in pipes:
            pipe.drain()
            pipe.close()
        output, said = (envfile.readable(data.decode(errors="replace"), file) for data in (printed, errors))
        noted = f"{said}\n{envfile.complaints_in(output)}"
        said, complaints = envfile.without_notes(said), envfile.without_notes(noted).strip()
        env = _variables_in(bytes(listing))
        for name in (*_SHELL_OWN, *(name for name, value in _UNTRANSLATED.items() if env.get(name) == value)):
            env.pop(name, None)
            env.update({name: base[name]} if name in base else {})
        if faults := envfile.faults_in(noted, cwd):
            shown = envfile.shortened(complaints)
            shown = shown if faults[0] in shown else envfile.shortened("\n".join(faults))
            failed(
                f"the --envfile {file} has an error. Correct it, or add `|| true` to a command that may be "
                f"missing.\n{shown}"
            )
        elif code != 0 or not listing:
            shown = envfile.shortened(f"{output}\n{said}".strip())
            failed(f"sourcing {file} ended the shell with status {code}. Correct that file.\n{shown}")
        elif name := _with_carriage_return(env, base):
            failed(
                f"the --envfile {file} leaves a carriage return in {name}. "
                "Convert the files that it reads from CRLF, as dos2unix does."
            )
        else:
            if complaints:
                note(f"sourcing {file} printed:\n{envfile.shortened(complaints)}")
            done(env)

    # Unless the file returns it, a status is only that of the last line, such as `[ -f x ] && ...`.
    script = f"{{ {envfile.SOURCE}; }} 3>&- 17>&2; "
    script += '[[ $_rankrun_status -lt 2 || $_rankrun_text != *"return $_rankrun_status"* ]] '
    script += "|| exit $_rankrun_status; "
    argv = ["bash", "-c", script + "command -p env -0 >&3", envfile.own_name(file)]
    stdio = [os.open(os.devnull, os.O_RDONLY), *(pipe.child_end for pipe in pipes)]
    try:
        children.watch(children.spawn(argv, base | _UNTRANSLATED, cwd, stdio), sourced)
    except OSError as error:
        failed(f"--envfile needs bash, which did not start ({error.strerror}). Install it, or use --env.")
    finally:
        for fd in stdio:
            os.close(fd)


def _variables_in(listing: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(item).partition("=") for item in listing.split(b"\0") if item)
    return {name: value for name, _, value in pairs}


def _with_carriage_return(env: dict[str, str], base: dict[str, str]) -> str:
    """A variable that got the end of a line from Windows. Only the file itself is cleaned of those."""
    changed = (name for name in env if env[name] != base.get(name) and not name.startswith("BASH_FUNC_"))
    return next((name for name in changed if "\r" in env[name] and env[name].strip()), "")
