"""Resolves the Runtime that a driver wishes for into what this node starts templates and ranks with.

No other part of the agent reads the wish. So whatever makes a node differ from the driver's machine, such
as another interpreter or another place for the project, has this one place to go.
"""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from rankrun._agent.children import Children
from rankrun._environ import gpus, job_variables
from rankrun._model.program import Program
from rankrun._wire.loop import Loop
from rankrun._wire.runtime import Runtime, VariablePolicy

_HASH_SEED = "PYTHONHASHSEED"


class NodeRuntime(NamedTuple):
    python: str
    folder: str
    program: Program  # with the sys.path that it has here
    env: dict[str, str]  # what all ranks of the node share


def resolve(
    wish: Runtime,
    program: Program,
    loop: Loop,
    children: Children,
    *,
    done: Callable[[NodeRuntime], object],
    failed: Callable[[str], object],
    note: Callable[[str], object],
) -> None:
    """Calls `done` or `failed`: at once, or from the loop if an --envfile has to be sourced first."""
    python, folder, policy = wish.python or sys.executable, wish.folder, wish.variables
    if not os.path.isdir(folder):
        failed(
            f"the working folder {folder} does not exist here. "
            "Create it, or run from a folder that every node has."
        )
        return

    def finish(env: dict[str, str]) -> None:
        env = {**policy.defaults, **env, **policy.overrides}
        if env[_HASH_SEED] in ("", "random"):  # with these, each process would draw its own
            env[_HASH_SEED] = policy.defaults[_HASH_SEED]
        try:
            env |= gpus.narrowed(env, policy.gpus) if policy.gpus else {}
        except LookupError as error:
            failed(str(error))
        else:
            done(NodeRuntime(python, folder, program._replace(path=wish.path), env))

    base = _inherited(policy) | policy.forwarded
    if policy.envfile is None:
        return finish(base)
    from rankrun._agent import envfile

    envfile.source(os.path.join(folder, policy.envfile), base, folder, loop, children, finish, failed, note)


def _inherited(policy: VariablePolicy) -> dict[str, str]:
    """Returns those of the agent's own variables that its ranks get."""
    if policy.inherit == "none":
        return {}
    if policy.envfile:
        from rankrun._agent import envfile

        own = job_variables.without_outer_job(envfile.login_variables())
    else:
        own = job_variables.without_outer_job(os.environ)
    return job_variables.minimal(own) | job_variables.of_mpi_task(own) if policy.inherit == "minimal" else own
