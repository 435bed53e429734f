"""Python's cache of source, its bytecode for `try` and `with`, and its record of handled exceptions."""

import contextlib
import inspect
import linecache
import sys
import threading
import traceback

from rankrun._rank.shims import python_frames


def test_the_error_that_a_thread_handles():
    thread = threading.get_ident()
    assert python_frames.handled_error(thread) is None
    try:
        raise KeyError
    except KeyError as error:
        assert python_frames.handled_error(thread) is error


def test_a_frame_is_protected_only_inside_a_try_or_a_with():
    seen = []

    def look():
        seen.append(python_frames.is_protected(sys._getframe(1)))

    look()
    try:
        look()
    finally:
        pass
    with contextlib.nullcontext():
        look()
    for _ in range(1):
        look()
    assert seen == [False, True, True, False]


def test_remembered_source_serves_tracebacks_and_inspect(monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    file, lines, names = "/nowhere/cell.py", ["def where():\n", "    return stack()\n"], {}
    python_frames.remember_source(file, lines)
    exec(compile("".join(lines), file, "exec"), {"stack": traceback.extract_stack}, names)
    linecache.checkcache()
    assert names["where"]()[-1].line == "return stack()"
    assert inspect.getsource(names["where"]) == "".join(lines)


def test_a_line_is_remembered_only_once_python_has_read_it(monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    assert python_frames.remembered_line(__file__, 1) == ""
    linecache.lazycache(__file__, globals())
    assert python_frames.remembered_line(__file__, 1) == ""
    line = linecache.getline(__file__, 1)
    assert python_frames.remembered_line(__file__, 1) == line != ""
