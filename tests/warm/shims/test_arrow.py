"""pyarrow starts a thread as it loads, and jemalloc's variable still keeps it from that."""

import importlib.util
import os

import pytest

from rankrun._warm.settings import native_variables
from rankrun._warm.shims import arrow

VARIABLE = "JE_ARROW_MALLOC_CONF"
THREADS = """
import contextlib, glob
from rankrun._warm.shims import arrow
with {}:
    import pyarrow
print(sum("jemalloc" in open(name).read() for name in glob.glob("/proc/self/task/*/comm")))
"""


@pytest.mark.skipif(not importlib.util.find_spec("pyarrow"), reason="needs pyarrow")
def test_the_allocator_starts_no_thread(cli):
    plain, patched = (
        int(cli.python("-c", THREADS.format(around), env={VARIABLE: None}).ok().stdout)
        for around in ("contextlib.nullcontext()", "arrow.without_thread()")
    )
    assert plain > 0 and patched == 0


def test_only_native_code_sees_the_variable_and_only_meanwhile(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    with arrow.without_thread():
        assert VARIABLE in native_variables() and VARIABLE not in os.environ
    assert VARIABLE not in native_variables()


def test_the_users_value_stands(monkeypatch):
    monkeypatch.setenv(VARIABLE, "narenas:1")
    with arrow.without_thread():
        assert native_variables()[VARIABLE] == "narenas:1"
    assert native_variables()[VARIABLE] == "narenas:1"


def test_a_value_that_a_library_sets_meanwhile_stays(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    with arrow.without_thread():
        monkeypatch.setenv(VARIABLE, "narenas:2")
    assert native_variables()[VARIABLE] == "narenas:2"
