"""Resolves the Runtime that a driver wishes for into what this node starts templates and ranks with.

No other part of the agent reads the wish. So whatever makes a node differ from the driver's machine, such
as another interpreter or another place for the project, has this one place to go.
"""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from rankrun._agent.children import Children, find_program
from rankrun._base import install
from rankrun._environ import gpus, job_variables
from rankrun._model.program import OWN_ENTRIES, Program
from rankrun._shipping import relocation
from rankrun._shipping.relocation import Relocation
from rankrun._wire.loop import Loop
from rankrun._wire.runtime import ProjectCopy, Runtime, VariablePolicy

_HASH_SEED = "PYTHONHASHSEED"


class NodeRuntime(NamedTuple):
    python: str
    folder: str
    program: Program  # with the sys.path that it has here
    env: dict[str, str]  # what all ranks of the node share
    relocate: Relocation  # leads the paths in a text to the node's copy of the project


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
    policy, copy = wish.variables, wish.copy
    relocate = Relocation(copy.roots, copy.folder, copy.spared) if copy else Relocation()
    try:
        importable = _enter(copy) if copy else []
    except OSError as error:
        failed(f"its copy of the project cannot be used ({error.strerror}). Check {error.filename}.")
        return
    folder = relocate(wish.folder)
    if not os.path.isdir(folder):
        failed(
            f"the working folder {folder} does not exist here. "
            "Create it, run from a folder that every node has, or leave out --ship never."
        )
        return
    other = bool(wish.installation and wish.installation.python != sys.executable)
    program = _placed(program, wish, relocate, has_own_libraries=other or bool(copy))

    def finish(env: dict[str, str]) -> None:
        env = {**policy.defaults, **env, **_relocated(policy.overrides, relocate)}
        env.pop(relocation.VARIABLE, None)  # an enclosing job's
        env |= relocate.variables()
        _extend(env, "PYTHONPATH", importable)
        python = wish.python or sys.executable
        if other and policy.envfile and not wish.python:
            python = find_program("python3", os.get_exec_path(env)) or python
        if frozen := env.get(job_variables.FROZEN):  # only now, since an --envfile may replace the path
            if not os.path.isdir(frozen):
                failed(
                    f"the frozen code in {frozen} is not here. Submit with a --log-dir that all nodes see."
                )
                return
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [frozen, env.get("PYTHONPATH")]))
        if env[_HASH_SEED] in ("", "random"):  # with these, each process would draw its own
            env[_HASH_SEED] = policy.defaults[_HASH_SEED]
        try:
            env |= gpus.narrowed(env, policy.gpus) if policy.gpus else {}
        except LookupError as error:
            failed(str(error))
        else:
            done(NodeRuntime(python, folder, program, install.importable(env), relocate))

    own, forwarded = _inherited(policy), _relocated(policy.forwarded, relocate)
    if other:
        forwarded = {name: it for name, it in forwarded.items() if not job_variables.is_of_installation(name)}
        _extend(forwarded, "PYTHONPATH", own.get("PYTHONPATH", "").split(os.pathsep))
    base = own | forwarded
    if policy.envfile is None:
        return finish(base)
    from rankrun._agent import envfile

    file = os.path.join(wish.folder, policy.envfile)
    file = relocate(os.path.normpath(file)) if copy else file
    envfile.source(file, base, folder, loop, children, finish, failed, note)


def _enter(copy: ProjectCopy) -> list[str]:
    """Notes that ranks will write in the copy, and gives the folders that they are to import it from."""
    from rankrun._shipping import editable, slots

    slots.mark_unfetched(slots.slot_of(copy.folder))
    # This node's Python may have an editable install of its own, which leads to other files.
    folders = [*copy.importable, *editable.import_folders(copy.roots[0])]
    return [os.path.normpath(os.path.join(copy.folder, folder)) for folder in folders]


def _placed(program: Program, wish: Runtime, relocate: Relocation, *, has_own_libraries: bool) -> Program:
    """Gives the program the file and the sys.path that it has here."""
    if program.kind not in ("module", "entry"):
        program = program._replace(target=relocate(program.target))
    if wish.path is None:
        return program
    path = [install.HOME] * install.is_copy()  # first, so that cloudpickle and the plugin are the driver's
    drivers = wish.installation.path if wish.installation and has_own_libraries else []
    for entry in wish.path:
        if entry not in drivers:
            path.append(relocate(entry))
        elif OWN_ENTRIES not in path:
            path.append(OWN_ENTRIES)
    return program._replace(path=path)


def _relocated(variables: dict[str, str], relocate: Relocation) -> dict[str, str]:
    return {name: relocate(value) for name, value in variables.items()}


def _extend(env: dict[str, str], name: str, folders: list[str]) -> None:
    """Adds those folders to a list that it lacks."""
    listed = env[name].split(os.pathsep) if env.get(name) else []
    if more := [folder for folder in dict.fromkeys(folders) if folder and folder not in listed]:
        env[name] = os.pathsep.join(listed + more)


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
