"""A stack that is read out of another Python's memory is the one that Python itself gives."""

import json
import sys

import pytest
from support.pythons import other_pythons
from support.waiting import until

from rankrun._agent.shims import python_memory

PROGRAM = """
    import json, sys, threading, time, traceback
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    def größe():
        for _ in range(1):
            try:
                pass
            finally:
                yield 读(
                    1,
                )
    class Reader:
        def __init__(self):
            {gap}
            list(größe())
    def 读(_):
        print(json.dumps([one[:3] for one in traceback.extract_stack()]), flush=True); time.sleep(600)
    Reader()
""".replace("{gap}", "pass" + "\n" * 300)


@pytest.mark.parametrize("python", [sys.executable, *other_pythons(10, 11, 12, 13)])
def test_files_lines_and_names_are_pythons_own(cli, python):
    child = cli.start(cli.write(PROGRAM, "🙂.py"), command=[python]).wait_for("]]")
    expected = list(map(tuple, json.loads(child.stdout)))
    until(lambda: python_memory.stack_in(child.pid) == expected, "the same stack", 20)
    assert [function for *_, function in expected] == ["<module>", "__init__", "größe", "读"]


@pytest.mark.parametrize("python", other_pythons(9))
def test_a_python_of_another_version_gives_nothing(cli, python):
    child = cli.start("-uc", "import time; print('up'); time.sleep(600)", command=[python]).wait_for("up")
    assert python_memory.stack_in(child.pid) == []


def test_only_pythons_are_printed(cli):
    other = cli.start(600, command=["sleep"])
    child = cli.start("-uc", "import time; print('up'); time.sleep(600)", command=[sys.executable])
    result = cli.python("-I", "-S", python_memory.__file__, other.pid, 2**30, child.wait_for("up").pid).ok()
    assert json.loads(result.stdout) == [child.pid, [["<string>", 1, "<module>"]]] and result.stderr == ""
