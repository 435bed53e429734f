"""Every way to read a variable goes through os.environ's class, and ctypes opens libraries in one place."""

import ctypes
import os

from rankrun._warm.shims import import_spies


def test_each_way_to_ask_for_a_variable_is_noted_but_no_search(monkeypatch):
    monkeypatch.setenv("INDEXED", "1")
    plain, read = type(os.environ), {}
    stop = import_spies.note_variables(read)
    try:
        found = os.environ["INDEXED"], os.environ.get("GOT"), os.getenv("ASKED"), "TESTED" in os.environ
        searched = dict(os.environ.items())
    finally:
        stop()
    assert found == ("1", None, None, False) and searched == os.environ
    assert list(read) == ["INDEXED", "GOT", "ASKED", "TESTED"] and type(os.environ) is plain


def test_each_way_to_open_a_library_is_noticed(monkeypatch):
    monkeypatch.setattr(ctypes, "_dlopen", ctypes._dlopen)  # so that the patch is undone
    opened = []
    import_spies.on_dlopen(lambda: opened.append(True))
    for load in (ctypes.CDLL, ctypes.PyDLL, ctypes.cdll.LoadLibrary):
        assert load(None).getpid() == os.getpid()
    assert len(opened) == 3
