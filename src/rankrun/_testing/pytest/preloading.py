"""Decides what the ranks of this pytest process are forked from."""

import sys
from importlib.util import find_spec
from typing import Any

import pytest

from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.warmth import FOR_A_GROUP
from rankrun._testing import measuring
from rankrun._testing.pool import WorkerSpec
from rankrun._testing.pytest import SURROUNDINGS
from rankrun._testing.pytest.shims import builtin_plugins, configuration
from rankrun._wire.messages import NotPreloaded

_MODULE = "rankrun._testing.pytest.ranks"
_COLLECT = f"{_MODULE}:collect()"


class Preloader:
    def __init__(self, session: pytest.Session, options: Options) -> None:
        config = self._config = session.config
        marked = [(item, mark) for item in session.items if (mark := item.get_closest_marker("ranks"))]
        self._files = list(dict.fromkeys(str(item.path) for item, _ in marked))
        self.replay: dict[str, Any] = {
            "args": [str(arg) for arg in config.invocation_params.args],
            "plugins": [name for name in config.invocation_params.plugins or () if isinstance(name, str)],
            "argv": list(sys.argv),
            # Plugins settle some of these later, such as a random seed.
            "options": {name: it for name, it in vars(config.option).items() if type(it) in (bool, int, str)},
            "worker": configuration.xdist_worker(config),
        }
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
            return self._cold._replace(warmth=PreloadPlan(list(self._steps)))
        data = {**self.replay, "files": self._files, "temp": str(builtin_plugins.base_temp(self._config))}
        return self._cold._replace(warmth=PreloadPlan([*self._steps, _COLLECT], data=data))

    def preload_dynamo(self) -> None:
        """DDP and the optimizers import it late, which costs each rank seconds."""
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
