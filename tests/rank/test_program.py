"""A program's __main__ is what this version of Python would make it."""

import pytest

PROGRAM = """
import sys
size: int = 1
print(sorted(name for name in globals() if name.startswith("__")), sys.modules["__main__"].__annotations__)
"""


@pytest.mark.parametrize("words", [["main.py"], ["-m", "main"], ["-c", PROGRAM]], ids=["script", "-m", "-c"])
def test_main_has_the_same_names_and_annotations(cli, words):
    cli.write(PROGRAM, "main.py")
    assert cli.run("-n", 1, *words).ok().lines == cli.python(*words).ok().lines


def test_code_may_be_indented_where_python_allows_that(cli):
    code = "\n    if True:\n        print('ran')\n"
    assert cli.run("-n", 1, "-c", code).stdout == cli.python("-c", code).stdout
