import inspect
import os
import sys

from rankrun._warm.shims import frame_modules


def test_the_answers_are_inspects_own_and_a_frame_needs_no_search(monkeypatch):
    scope = {"__name__": __name__, "sys": sys}
    exec("frame = sys._getframe()", scope)
    asked = [sys._getframe(), sys._getframe(1), scope["frame"], os, inspect.getmodule, 1]
    plain, expected = inspect.getmodule, [inspect.getmodule(item) for item in asked]
    with frame_modules.found_quickly():
        assert [inspect.getmodule(item) for item in asked] == expected
        monkeypatch.delattr(inspect, "getabsfile")  # with which the search begins
        assert inspect.getframeinfo(sys._getframe()).code_context
        monkeypatch.undo()
    assert inspect.getmodule is plain
