"""Declares what a driver wishes its ranks to run in: a Python, a folder, a sys.path and variables.

It is only a wish, since the driver cannot see the node. _agent/runtime.py resolves it there.
"""

from typing import NamedTuple


class VariablePolicy(NamedTuple):
    """The sources of a rank's variables, from the weakest to the strongest."""

    defaults: dict[str, str]
    inherit: str  # how much of the node's own environment counts: all, minimal or none
    forwarded: dict[str, str]  # from the driver's environment
    envfile: str | None
    overrides: dict[str, str]  # --env
    gpus: list[int]  # the only ones to show, by their places among those that the above leaves visible


class ProjectCopy(NamedTuple):
    """Where the node has the project, if not at the driver's path."""

    roots: list[str]  # the names that the driver has for the project's folder
    folder: str
    spared: list[str]  # paths in the project that stay where they are: its Python environments
    importable: list[str]  # those that an editable install puts on sys.path


class Installation(NamedTuple):
    """The driver's Python. A node that runs another has its own PATH and libraries."""

    python: str | None  # None: the node's is another in any case, since it is an image's
    path: list[str]  # the entries of sys.path that belong to it


class Runtime(NamedTuple):
    python: str | None  # None: the agent's own
    folder: str
    path: list[str] | None  # the whole of sys.path. None: what the interpreter would give the program
    variables: VariablePolicy
    installation: Installation | None = None  # None: take the driver's PATH and sys.path as they are
    copy: ProjectCopy | None = None
