"""Reaches into pytest's tmpdir and capture plugins, which offer their state only as fixtures.

The caller runs no fixture for a marked test, yet it must know the base folder, find the terminal for a
rank's debugger, and capture its own teardown. A rank must get a base folder after the configuration is done.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pytest

from rankrun._base.errors import UsageError

APPLIES_TO = "pytest 7.4 to 9"


def base_temp(config: pytest.Config) -> Path:
    """Returns the folder that holds every `tmp_path`. Raises UsageError."""
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        raise UsageError("tests on ranks need pytest's tmpdir plugin. Leave out -p no:tmpdir.")
    return factory.getbasetemp()


def move_base_temp(config: pytest.Config, path: Path) -> None:
    """Has the effect of `--basetemp`: the folder is made when a fixture first needs it."""
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = path, None


def terminal_name(config: pytest.Config) -> str | None:
    """Names the terminal on the standard input that pytest's capture has put aside."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    stdin = getattr(getattr(manager, "_global_capturing", None), "in_", None)
    fd = getattr(stdin, "targetfd_save", 0)
    return os.ttyname(fd) if os.isatty(fd) else None


def capturing(item: pytest.Item, phase: str) -> AbstractContextManager[object]:
    """Captures this process's output into the sections of the item's next report."""
    manager = item.config.pluginmanager.get_plugin("capturemanager")
    return manager.item_capture(phase, item) if manager else nullcontext()
