"""The modules of rankrun's own that a thread's call is recognised by."""

import importlib.util

import pytest

from rankrun._observers.diagnosis import calls


@pytest.mark.parametrize("name", [*calls._MEETING, *calls._DEBUGGER])
def test_each_still_exists(name):
    assert importlib.util.find_spec(name.removesuffix("."))
