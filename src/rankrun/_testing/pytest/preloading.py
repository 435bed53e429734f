"""Decides what the ranks of this pytest process are forked from.

At best that is a template which has imported the libraries and collected every file with a marked test.
A file that forks cannot share gets a second template, with the libraries alone.
"""

import os
import sys
from importlib.util import find_spec

import pytest

from rankrun._environ.job_variables import differing
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.preloading import FOR_A_GROUP, REHEARSAL
from rankrun._testing import measuring
from rankrun._testing.protocol import CollectFiles, PytestCommand
from rankrun._testing.pytest import SURROUNDINGS
from rankrun._testing.pytest.shims import builtin_plugins, configuration
from rankrun._testing.worker_job import WorkerSpec
from rankrun._wire.codec import encode
from rankrun._wire.messages import NotPreloaded

_MODULE = "rankrun._testing.pytest.ranks"
_COLLECT = f"{_MODULE}:collect"


class Preloader:
    """Writes the WorkerSpec for each test file, and improves it by what earlier tests have shown."""

    def __init__(self, session: pytest.Session, options: Options) -> None:
        config = self._config = session.config
        marked = [(item, mark) for item in session.items if (mark := item.get_closest_marker("ranks"))]
        self._files = list(dict.fromkeys(str(item.path) for item, _ in marked))
        self.command = PytestCommand(
            [str(arg) for arg in config.invocation_params.args],
            [name for name in config.invocation_params.plugins or () if isinstance(name, str)],
            list(sys.argv),
            {name: value for name, value in vars(config.option).items() if type(value) in (bool, int, str)},
            configuration.xdist_worker(config),
        )
        grouped = any(
            mark.kwargs.get("backend", "auto") and mark.kwargs.get("framework", "torch") == "torch"
            for _, mark in marked
        )
        self._group = FOR_A_GROUP if grouped and find_spec("torch") else []
        first = ["coverage"] * bool(measuring.wanted()) + [_MODULE]
        # What these files import is remembered from run to run, and for the first this is a fair guess.
        guesses = [name for name in ("torch",) if self._group or name in sys.modules]
        self._plan = PreloadPlan(
            f"pytest {sorted(self._files)}", first, REHEARSAL, guesses=guesses, captures=True
        )
        env, path = config.stash[SURROUNDINGS]
        changed = {name for name in differing(env, os.environ) if not name.startswith("PYTEST_")}
        # Ranks that collect by themselves get torch only if no conftest file has set a variable for it.
        self._for_uncollected = [] if changed else guesses + self._group
        env = configuration.without_cov_variables(env)
        program = Program.entry(f"{_MODULE}:run")._replace(path=path)
        # A rank shows its failure before the debugger's prompt.
        capture = config.getoption("capture", "no") != "no" and not config.getoption("usepdb", False)
        self._cold = WorkerSpec(
            program,
            None,
            options,
            env,
            str(config.invocation_params.dir),
            capture,
            builtin_plugins.terminal_name(config),
        )

    def for_file(self, file: str) -> WorkerSpec:
        if sys.platform != "linux":
            return self._cold
        if file not in self._files:
            modules = list(dict.fromkeys(self._plan.modules + self._for_uncollected))
            return self._cold._replace(preload=self._plan._replace(modules=modules, guesses=[]))
        temp = str(builtin_plugins.base_temp(self._config))
        # As text, since the agent does not know the type.
        data = encode(CollectFiles(self.command, self._files, temp, self._group)).decode()
        return self._cold._replace(preload=self._plan._replace(collect=_COLLECT, data=data))

    def learn(self, left_out: NotPreloaded) -> str:
        """Takes note that a node preloaded less. Returns what the user should know of it."""
        if left_out.step != _COLLECT:
            return left_out.text
        culprits = left_out.culprits or {"collection": left_out.problem}
        # The other files get a new template, unless the fault lies in what all of them need.
        others = [file for file in self._files if file not in culprits]
        self._files = others if others != self._files else []
        why = "; ".join(f"{culprit} {problem}" for culprit, problem in culprits.items())
        return f"each rank has to collect its test by itself, which is slower, because {why}"
