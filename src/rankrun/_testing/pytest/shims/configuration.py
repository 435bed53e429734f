"""Repeats the caller's command line in another process, without what only the caller may do.

`pytest.main` parses and runs in one call, so this uses `_prepareconfig`, which stops in between. It also
knows the option names of pytest's own plugins and of xdist, cov, html and reportlog, xdist's `workerinput`,
and pytest-cov's variables: two processes must not both choose the tests or write the same files.
"""

import json
import os
from collections.abc import Generator, Mapping
from typing import Any

import pytest
from _pytest.config import _prepareconfig

APPLIES_TO = "pytest 7.4 to 9, pytest-xdist 3, pytest-cov up to 7"

# The caller chooses the tests, spreads them, debugs and writes the files. The agent captures the output,
# and keeps it even when a rank crashes.
OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("cacheclear", "usepdb", "trace", "looponfail", "distload"), False),
    **dict.fromkeys(("basetemp", "numprocesses", "report_log", "htmlpath", "pastebin"), None),
    "capture": "no",
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}


def parse(
    args: list[str], plugins: list[Any], options: dict[str, Any], worker: dict[str, Any] | None
) -> pytest.Config:
    """Builds a configuration that is not yet in effect. `options` replace what the arguments gave."""
    config = _prepareconfig(args, [*plugins, _EarlyOverrides()])
    vars(config.option).update(options | OVERRIDES)
    if worker is not None:
        vars(config).update(workerinput=worker, workeroutput={})
    config.pluginmanager.set_blocked("faulthandler")  # it would take the dumps from the agent
    if config.pluginmanager.has_plugin("rerunfailures"):  # it would start a thread, to no purpose
        config.pluginmanager.set_blocked("rerunfailures")
        config.addinivalue_line("markers", "flaky")
    return config


def xdist_worker(config: pytest.Config) -> dict[str, Any] | None:
    """Returns what xdist told this worker, as plain data. Its `worker_id` fixture needs that on a rank."""
    told: dict[str, Any] | None = getattr(config, "workerinput", None)
    return told and json.loads(json.dumps(told, default=str, skipkeys=True))


def without_cov_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables with which pytest-cov before 7 starts a second measurement in each child."""
    return {name: value for name, value in env.items() if not name.startswith("COV_CORE_")}


class _EarlyOverrides:
    """Overrides the options that plugins act on during the parse: pytest-cov would erase its data file."""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, object, None]:
        vars(early_config.known_args_namespace).update(capture="no", cov_source=[])
        yield
