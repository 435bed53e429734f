"""pytest's tmpdir and capture plugins still keep their state where the shim looks."""

import os
import subprocess
import sys

import pytest

from rankrun._base.errors import UsageError
from rankrun._testing.pytest.shims import builtin_plugins


def test_the_base_folder_is_that_of_tmp_path(pytestconfig, tmp_path, pytester):
    assert builtin_plugins.base_temp(pytestconfig) == tmp_path.parent
    with pytest.raises(UsageError, match="no:tmpdir"):
        builtin_plugins.base_temp(pytester.parseconfig())


def test_the_base_folder_moves_even_after_its_first_use(pytester):
    pytester.makepyfile(
        """
        from pathlib import Path
        from rankrun._testing.pytest.shims import builtin_plugins

        def test_move(pytestconfig, tmp_path):
            builtin_plugins.move_base_temp(pytestconfig, Path("moved").resolve())

        def test_use(tmp_path):
            assert tmp_path.parent == Path("moved").resolve()
        """
    )
    pytester.inline_run().assertoutcome(passed=2)


def test_the_terminal_is_found_behind_the_capture(suite):
    suite.write(
        """
        from rankrun._testing.pytest.shims import builtin_plugins

        def test_it(pytestconfig):
            assert not os.isatty(0)
            open("name", "w").write(builtin_plugins.terminal_name(pytestconfig))
        """
    )
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        subprocess.run([sys.executable, "-m", "pytest"], stdin=theirs, timeout=60, check=True)
        assert suite.lines("name") == [os.ttyname(theirs)]


def test_output_between_two_tests_is_captured_for_an_item(pytester):
    class Loop:
        def pytest_runtest_protocol(self, item):
            with builtin_plugins.capturing(item, "teardown"):
                print("said")
            call = pytest.CallInfo.from_call(list, "teardown")
            self.sections = pytest.TestReport.from_item_and_call(item, call).sections
            return True

    pytester.makepyfile("def test_it(): pass")
    pytester.inline_run(plugins=[loop := Loop()])
    assert loop.sections == [("Captured stdout teardown", "said\n")]
