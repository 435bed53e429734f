"""Finds what a template took from its environment as Python started, before any import could be watched."""

import json
import os
import site
import sys
from importlib import import_module
from types import FrameType

from rankrun._environ.job_variables import RANK_VARIABLES, differing
from rankrun._warm import sandbox, scout
from rankrun._warm.generators import GeneratorWatch
from rankrun._warm.origins import STANDARD, Origins, identity, listing, namespace
from rankrun._warm.shims import import_spies
from rankrun._warm.step import searchers, searches_for

# The loader, libc and the interpreter read these, and only once.
_PREFIXES = ("LD_", "GLIBC_", "MALLOC_", "PYTHON", "LC_", "LANG", "TZ", "HOME")
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_METADATA = (".dist-info", ".egg-info", ".egg-link", ".pth", ".start")


class Startup:
    def __init__(self, variables: dict[str, str], origins: Origins, *, is_kept: bool) -> None:
        """Call it before the first import. `variables` are those that the process was started with."""
        self._variables, self._folder = variables, os.getcwd()
        self._path = list(sys.path)
        custom = [name for name, it in sys.modules.items() if origins.of_scope(namespace(it)) != STANDARD]
        custom.remove("__main__")
        files = [str(namespace(sys.modules[name]).get("__file__")) for name in custom]
        self._files = [*files, sys.executable, os.path.join(sys.prefix, "pyvenv.cfg")]
        # sitecustomize and .pth files run again in a scout, this time under a spy.
        answer = scout.in_child(lambda report: _repeat_site(custom, variables, report))
        self._has_ended = answer.endswith(b"\n.")  # they have run to their end, and had no effect
        self._read: set[str] = {json.loads(line) for line in answer.split(b"\n")[:-1]}
        self._installed = self._installation() if is_kept else None

    def why_cold(self, of_a_rank: set[str]) -> str:
        """Says why each rank must start Python itself, if it must."""
        if name := min(self._read & of_a_rank, default=None):
            return f"sitecustomize or a .pth file reads {name}"
        # With nothing read, there was no sandbox to try them in.
        has_effect = self._read and not self._has_ended
        return "sitecustomize or a .pth file has an effect, such as a write or a seed" if has_effect else ""

    def is_stale(self, variables: dict[str, str], folder: str) -> bool:
        """Whether an interpreter that was started now, with these, could be any different."""
        changed = differing(variables, self._variables)
        if any(name.startswith(_PREFIXES) or name in self._read for name in changed):
            return True
        entries = (
            entry for name in _SEARCH_PATHS if variables.get(name) for entry in variables[name].split(":")
        )
        if folder != self._folder and not all(map(os.path.isabs, entries)):
            return True
        return self._installed is not None and self._installed != self._installation()

    def _installation(self) -> object:
        files = [os.path.join(folder, name) for folder in self._path for name in listing(folder)]
        wanted = (file for file in files if file.endswith(_METADATA) or "customize" in os.path.basename(file))
        return {file: identity(file) for file in (*wanted, *self._files)}


def _repeat_site(custom: list[str], variables: dict[str, str], report: int) -> None:
    def read(name: str) -> None:
        os.write(report, json.dumps(name).encode() + b"\n")

    def searched(frame: FrameType) -> None:
        for name in RANK_VARIABLES:
            if searches_for(searchers(frame), name):
                read(name)

    for name in custom:
        del sys.modules[name]
    os.environ.clear()
    os.environ.update(variables)
    import_module("random")
    generators = GeneratorWatch()
    scout.silence()
    sandbox.enter([1, 2, report])
    with import_spies.variables(read, searched=searched):
        read("")
        site.main()
    if not generators.seeded():  # a fork draws a new seed
        os.write(report, b".")
