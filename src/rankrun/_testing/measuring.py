"""Extends the caller's coverage.py measurement, whoever started it, to the ranks.

The lines travel in messages, so nodes need no shared folder and there are no files to combine.
"""

import os
import sys
from typing import Any

from rankrun._testing.shims import coverage_data

_OPTIONS = ("source", "source_pkgs", "include", "omit", "branch")
_EXPECTED_WARNINGS = ["already-imported", "module-not-imported", "module-not-measured", "no-data-collected"]


def wanted() -> dict[str, Any] | None:
    """What a rank needs to measure as this process does, if it does."""
    if (running := _running()) is None:
        return None
    options = {name: running.get_option(f"run:{name}") or None for name in _OPTIONS}
    file = coverage_data.config_file_of(running)
    return {**options, "config_file": os.path.abspath(file) if file else False}


def merge(measured: dict[str, Any], context: str | None) -> None:
    if (running := _running()) is None:
        return
    if context:
        running.switch_context(context)
    data = coverage_data.data_of(running)
    if running.get_option("run:branch"):
        data.add_arcs({file: [tuple(arc) for arc in arcs] for file, arcs in measured["run"].items()})
    else:
        data.add_lines(measured["run"])
    data.add_file_tracers(measured["tracers"])


class Meter:
    """Measures one test in a rank."""

    def __init__(self, options: dict[str, Any]) -> None:
        import coverage

        self._coverage = coverage.Coverage(data_file=None, **options)
        self._coverage.set_option("run:disable_warnings", _EXPECTED_WARNINGS)
        self._coverage.start()

    def stop(self) -> dict[str, Any]:
        self._coverage.stop()
        data = self._coverage.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        run = {file: found for file in data.measured_files() if (found := read(file))}
        return {"run": run, "tracers": {file: name for file in run if (name := data.file_tracer(file))}}


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if kind else None
