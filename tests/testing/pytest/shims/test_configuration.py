"""A repeated command line still has the options and plugins that the shim overrides."""

import sys
import textwrap

import pytest

from rankrun._testing.pytest.shims import configuration

PARSE = """
import os
from rankrun._testing.pytest.shims import configuration, running

def parse(*args, options={}, worker=None):
    return configuration.parse(list(args), [], options, worker)

"""


@pytest.fixture
def check(suite):
    """Runs in a process of its own, since nothing ever undoes such a configuration."""

    def check(source):
        result = suite.pytester.run(sys.executable, "-c", PARSE + textwrap.dedent(source), timeout=60)
        assert result.ret == 0, result.stderr.str()

    return check


def test_every_overridden_option_of_an_installed_plugin_exists(pytester):
    pytest.importorskip("xdist")
    known = vars(pytester.parseconfig("-p", "xdist", "-p", "xdist.looponfail").option)
    of_other_plugins, since_8_4 = {"report_log", "htmlpath"}, {"stepwise_reset"}
    assert set(configuration.OVERRIDES) - set(known) <= of_other_plugins | since_8_4


def test_options_are_settled_before_any_plugin_is_configured(suite, check):
    suite.write(
        "def pytest_configure(config):\n    os.environ['SEEN'] = config.option.tbstyle", "conftest.py"
    )
    check(
        """
        assert parse().pluginmanager.is_blocked("faulthandler") and "SEEN" not in os.environ
        config = parse("--pdb", "--tb=line", options={"tbstyle": "no"})
        running.collect(config)
        assert os.environ["SEEN"] == "no" and not config.pluginmanager.has_plugin("pdbinvoke")
        assert config.pluginmanager.get_plugin("capturemanager")._method == "no"
        """
    )


def test_the_callers_coverage_data_is_left_alone(suite, check):
    pytest.importorskip("pytest_cov")
    (suite.path / ".coverage").write_text("the caller's")
    check(
        """
        import coverage
        running.collect(parse("-p", "pytest_cov", "--cov=."))
        assert coverage.Coverage.current() is None
        """
    )
    assert suite.lines(".coverage") == ["the caller's"]


def test_xdist_takes_a_rank_for_its_worker(suite, check):
    pytest.importorskip("xdist")
    suite.write(
        """
        from rankrun._testing.pytest.shims import configuration

        def test_it(pytestconfig):
            open("told", "w").write(repr(configuration.xdist_worker(pytestconfig)))
        """
    )
    suite.run("-p", "xdist", "-n1").result.assert_outcomes(passed=1)
    check(
        """
        import xdist
        session = running.collect(parse("-p", "xdist", "-n1", worker=eval(open("told").read())))
        assert xdist.get_xdist_worker_id(session) == "gw0" and len(session.items) == 1
        """
    )
