"""Extends the caller's coverage.py measurement, whoever started it, to the ranks.

The lines travel in messages, so nodes need no shared folder and there are no files to combine.
"""

import json
import os
import sys
from typing import Any

from rankrun._shipping import relocation
from rankrun._testing.shims import coverage_data

_OPTIONS = ("source", "source_pkgs", "include", "omit", "branch")
_EXPECTED_WARNINGS = ["already-imported", "module-not-imported", "module-not-measured", "no-data-collected"]


def wanted() -> dict[str, Any] | None:
    """Returns the options with which a rank measures as this process does, or None if it does not."""
    if (running := _running()) is None:
        return None
    options = {name: running.get_option(f"run:{name}") or None for name in _OPTIONS}
    file = coverage_data.config_file_of(running)
    return {**options, "config_file": os.path.abspath(file) if file else False}


def merge(measurements: list[bytes], context: str | None) -> None:
    """Adds what the ranks' Meters gave to this process's measurement."""
    if not measurements or (running := _running()) is None:
        return
    if context:
        running.switch_context(context)
    data = coverage_data.data_of(running)
    for run, tracers in map(json.loads, measurements):
        if running.get_option("run:branch"):
            data.add_arcs({file: [tuple(arc) for arc in arcs] for file, arcs in run.items()})
        else:
            data.add_lines(run)
        data.add_file_tracers(tracers)


class Meter:
    """Measures one test in a rank."""

    def __init__(self, options: dict[str, Any]) -> None:
        import coverage

        self._coverage = coverage.Coverage(data_file=None, **options)
        self._coverage.set_option("run:disable_warnings", _EXPECTED_WARNINGS)
        self._coverage.start()

    def stop(self) -> bytes:
        self._coverage.stop()
        data = self._coverage.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        run = {file: found for file in data.measured_files() if (found := read(file))}
        tracers = {file: name for file in run if (name := data.file_tracer(file))}
        return relocation.of_this_rank().back.in_json(json.dumps([run, tracers])).encode()


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if kind else None
