"""Works out the variables that all ranks of a node share."""

import os
from collections.abc import Callable

from rankrun import _job_variables
from rankrun._agent.children import Children
from rankrun._agent.streams import Outlet
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Environment

# A last line such as `[ -f x ] && ...` leaves status 1, which is no failure.
_SOURCE = 'exec 3>&1 1>&2; set -a; . "$0" 3>&- || [ $? -lt 2 ] || exit; command -p env -0 >&3'
_SHELL_OWN = ("_", "SHLVL")


def compose(
    wanted: Environment,
    cwd: str,
    loop: Loop,
    children: Children,
    done: Callable[[dict[str, str]], object],
    failed: Callable[[str], object],
) -> None:
    own = {} if wanted.inherit == "none" else _job_variables.without_outer_job(os.environ)
    if wanted.inherit == "minimal":
        own = {**_job_variables.minimal(own), **_job_variables.of_mpi_task(own)}
    base = {**own, **wanted.forwarded}

    def finish(env: dict[str, str]) -> None:
        done({**wanted.defaults, **env, **wanted.overrides})

    if wanted.envfile is None:
        return finish(base)
    file = os.path.join(cwd, wanted.envfile)
    if not os.access(file, os.R_OK):
        failed(f"cannot read the --envfile {file}. Give a path that exists on every node.")
        return
    listing, words = bytearray(), bytearray()
    outlets = [Outlet(loop, 0, listing.extend), Outlet(loop, 0, words.extend)]

    def sourced(code: int) -> None:
        for outlet in outlets:
            outlet.drain()
            outlet.close()
        if code != 0 or not listing:
            said = words[-2000:].decode(errors="replace").strip()
            failed(f"sourcing {file} ended the shell with status {code}. Correct that file.\n{said}")
            return
        pairs = (os.fsdecode(bytes(item)).partition("=") for item in listing.split(b"\0") if item)
        env = {name: value for name, _, value in pairs if name not in _SHELL_OWN}
        finish({**env, **{name: base[name] for name in _SHELL_OWN if name in base}})

    stdio = [os.open(os.devnull, os.O_RDONLY), *(outlet.child_end for outlet in outlets)]
    try:
        children.watch(children.spawn(["bash", "-c", _SOURCE, file], base, cwd, stdio), sourced)
    except OSError as error:
        failed(f"--envfile needs bash, which did not start ({error.strerror}). Install it, or use --env.")
    finally:
        for fd in stdio:
            os.close(fd)
