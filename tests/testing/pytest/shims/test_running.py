"""pytest and pluggy still let a session be collected and run by hand."""

import sys

import pluggy

from rankrun._testing.pytest.shims import running

BY_HAND = """
from rankrun._testing.pytest.shims import configuration, running

session = running.collect(configuration.parse([], [], {}, None))
first, second = session.items
running.run_phases(first, second)
open("seen", "a").write("between\\n")
running.tear_down(session, second)
open("seen", "a").write("shared\\n")
running.tear_down(session, None)
"""


def test_fixtures_last_as_long_as_the_following_test_shares_them(suite):
    suite.write(
        """
        @pytest.fixture(scope="module")
        def model():
            yield
            open("seen", "a").write("down\\n")

        @pytest.mark.parametrize("turn", [0, 1])
        def test_it(model, turn):
            open("seen", "a").write(f"turn {turn}\\n")
        """
    )
    assert suite.pytester.run(sys.executable, "-c", BY_HAND, timeout=60).ret == 0
    assert suite.lines("seen") == ["turn 0", "between", "shared", "down"]


def test_other_plugins_leave_one_hook_only():
    class Plugin:
        @pluggy.HookimplMarker("toy")
        def one(self):
            return self

        two = one

    manager, kept = pluggy.PluginManager("toy"), Plugin()
    for plugin in (Plugin(), kept, Plugin()):
        manager.register(plugin)
    running.keep_only(manager.hook.one, kept)
    assert manager.hook.one() == [kept] and len(manager.hook.two()) == 3


def test_an_item_takes_a_location_and_a_parameter_that_is_no_argument(pytester):
    pytester.makeconftest(
        """
        from rankrun._testing.pytest.shims import running

        def pytest_generate_tests(metafunc):
            running.add_parameter(metafunc, "_hidden", [1, 2], ["one", "two"])
        """
    )
    pytester.makepyfile("def test_it(): pass")
    pytester.inline_run().assertoutcome(passed=2)
    _, item = pytester.inline_genitems()[0]
    running.set_location(item, ["elsewhere.py", 7, "name"])
    assert (item.name, running.parameters(item)) == ("test_it[two]", {"_hidden": 2})
    assert item.location == ("elsewhere.py", 7, "name")
