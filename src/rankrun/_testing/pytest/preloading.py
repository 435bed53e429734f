"""Decides what the ranks of this pytest process are forked from.

At best that is a template which has imported the libraries and collected every file with a marked test.
A file that forks cannot share gets a second template, with the libraries alone.
"""

import sys
from importlib.util import find_spec

import pytest

from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.warmth import FOR_A_GROUP
from rankrun._testing import measuring
from rankrun._testing.protocol import CollectFiles, PytestCommand
from rankrun._testing.pytest import SURROUNDINGS
from rankrun._testing.pytest.shims import builtin_plugins, configuration
from rankrun._testing.worker_job import WorkerSpec
from rankrun._wire.codec import encode
from rankrun._wire.messages import NotPreloaded

_MODULE = "rankrun._testing.pytest.ranks"
_COLLECT = f"{_MODULE}:collect()"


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
        steps: list[str] = [name for name in ("torch", "numpy") if name in sys.modules]
        steps += FOR_A_GROUP if grouped and find_spec("torch") else []
        steps += ["coverage"] if measuring.wanted() else []
        self._steps = list(dict.fromkeys([*steps, _MODULE]))
        env, path = config.stash[SURROUNDINGS]
        env = configuration.without_cov_variables(env)
        program = Program("entry", f"{_MODULE}:run", [], path)
        # A rank shows its failure before the debugger's prompt.
        capture = config.getoption("capture", "no") != "no" and not config.getoption("usepdb", False)
        self._cold = WorkerSpec(
            program,
            PreloadPlan([]),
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
            return self._cold._replace(preload=PreloadPlan(list(self._steps)))
        collect = CollectFiles(self.command, self._files, str(builtin_plugins.base_temp(self._config)))
        data = encode(collect).decode()  # as text, since the agent does not know the type
        return self._cold._replace(preload=PreloadPlan([*self._steps, _COLLECT], data=data))

    def preload_dynamo(self) -> None:
        """Adds torch._dynamo, which DDP and the optimizers import late, at a cost of seconds a rank."""
        if "torch._dynamo" not in self._steps:
            self._steps.append("torch._dynamo")

    def learn(self, left_out: NotPreloaded) -> str:
        """Takes note that a node preloaded less. Returns what the user should know of it."""
        if left_out.step != _COLLECT:
            return left_out.text
        culprits = left_out.culprits or {"collection": left_out.problem}
        # The other files get a new template. With none left, the agents already know to skip this step.
        self._files = [file for file in self._files if file not in culprits] or self._files
        why = "; ".join(f"{culprit} {problem}" for culprit, problem in culprits.items())
        return f"each rank has to collect its test by itself, which is slower, because {why}"
