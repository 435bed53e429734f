"""Adds a rank's lines to a running measurement, through `Coverage._data` and `Coverage.config`.

The public `get_data()` searches the whole source tree on each call, and warns of what is still to run.
No public call tells which configuration file was read.
"""

from typing import Any

APPLIES_TO = "coverage 7"


def data_of(running: Any) -> Any:
    """Returns the CoverageData that a started Coverage will save."""
    return running._data


def config_file_of(running: Any) -> str | None:
    file: str | None = running.config.config_file
    return file
