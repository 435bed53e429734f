"""pytest's own features and those of common plugins, on ranks. These suites need no process group."""

import json
import signal
import sys
from xml.etree import ElementTree

import pytest
from support.waiting import alive, until

MARK = "pytestmark = pytest.mark.ranks(2, backend=None)\n"


def test_fixtures_and_helpers_work_on_ranks(suite):
    suite.write(
        """
        def note(word):
            with open("order-" + os.environ.get("RANK", "caller"), "a") as file:
                print(word, file=file)

        def scoped(scope):
            @pytest.fixture(scope=scope, autouse=True, name=scope + "_fixture")
            def fixture():
                note(scope)
                yield
                note("/" + scope)
            return fixture

        a, b, c, d = map(scoped, ["session", "module", "class", "function"])

        def pytest_addoption(parser):
            parser.addoption("--colour")
        """,
        "sub/conftest.py",
    )
    suite.write(
        """
        def test_plain():
            pass

        @pytest.mark.ranks(2, backend=None)
        def test_all(rank, request, monkeypatch, capsys, caplog):
            assert request.config.getoption("colour") == "red"
            with pytest.raises(ZeroDivisionError):
                1 / 0
            with pytest.warns(UserWarning, match="caught"):
                warnings.warn("caught")
            warnings.warn("loose", DeprecationWarning)
            monkeypatch.setenv("PATCHED", "1")
            print("rank", rank)
            assert capsys.readouterr().out == f"rank {rank}\\n"
            logging.warning("logged")
            assert caplog.messages == ["logged"]
        """,
        "sub/test_it.py",
    )
    suite.write("def test_next_module():\n    assert 'PATCHED' not in os.environ\n", "sub/test_z.py")
    run = suite.run("sub", "--colour=red")
    run.result.assert_outcomes(passed=3, warnings=1)
    assert "DeprecationWarning: loose" in run.stdout
    scopes = ["session", "module", "class", "function"]
    for rank in (0, 1):
        assert suite.lines(f"order-{rank}") == scopes + [f"/{scope}" for scope in reversed(scopes)]
    assert suite.lines("order-caller").count("/module") == 2


def test_a_failure_shows_the_diff_and_each_ranks_output(suite):
    suite.write(
        """
        @pytest.mark.ranks(3, backend=None)
        def test_it(rank, capfd, record_property):
            os.write(1, b"taken")
            assert capfd.readouterr().out == "taken"
            print("out of", rank)
            print("err of", rank, file=sys.stderr)
            logging.warning("log of %d", rank)
            record_property("loss", 0.5)
            assert {"key": rank == 1} == {"key": False}
        """
    )
    run = suite.run(
        "-q", "--junitxml=out.xml", "-ojunit_logging=all", "-ojunit_family=xunit1", "--durations=0"
    )
    assert run.stdout.splitlines()[0].startswith("F ")
    assert "{'key': True} != {'key': False}" in run.texts["test_it"]
    assert "this failure is from rank 1 of 3" in run.texts["test_it"]
    assert "FAILED test_it.py::test_it - rank 1: " in run.stdout
    run.result.stdout.fnmatch_lines(["*slowest durations*", "*s setup *test_it.py::test_it"])
    for rank in range(3):
        assert run.sections["test_it"][f"Captured stdout rank {rank}"] == f"out of {rank}\n"
        assert run.sections["test_it"][f"Captured stderr rank {rank}"] == f"err of {rank}\n"
        assert run.sections["test_it"][f"Captured log call rank {rank}"].endswith(f"log of {rank}")
    assert run.stdout.count("\nout of 1") == 1
    [case] = ElementTree.parse(suite.path / "out.xml").iter("testcase")
    assert case.get("name") == "test_it" and "rank 1" in case.find("failure").get("message")
    assert "out of 2" in case.find("system-out").text
    assert [it.attrib for it in case.iter("property")] == [{"name": "loss", "value": "0.5"}]


@pytest.mark.slow
def test_selection_stopping_and_live_output(suite):
    suite.write(
        MARK
        + "def test_one(rank):\n    print('hello from', rank)\n"
        + "def test_two(rank):\n    assert rank == 0 or os.path.exists('fixed')\n"
        + "def test_three():\n    pass\n"
    )
    run = suite.run("-x", "-s")
    assert run.outcomes == {"test_one": "passed", "test_two": "failed"}
    assert "[rank 1] hello from 1" in run.stdout
    (suite.path / "fixed").touch()
    assert suite.run("--lf").outcomes == {"test_two": "passed"}
    assert suite.run("-k", "three", "test_it.py::test_one", "test_it.py::test_three").outcomes == {
        "test_three": "passed"
    }


def test_ranks_leave_the_callers_files_alone(suite):
    suite.write(
        """
        def test_before(tmp_path, cache):
            logging.warning("from the caller")
            cache.set("some/key", str(tmp_path))

        @pytest.mark.ranks(2, backend=None)
        def test_ranks(cache, tmp_path):
            assert os.path.isdir(cache.get("some/key", None))
        """
    )
    suite.run("--cache-clear", "--log-file=log", "--basetemp=base").result.assert_outcomes(passed=2)
    assert "from the caller" in suite.lines("log")[0]


def test_pytest_exit_on_a_rank_ends_the_session(suite):
    suite.write(MARK + "def test_a(rank):\n    rank and pytest.exit('enough', 7)\ndef test_b():\n    pass\n")
    run = suite.run()
    assert (run.result.ret, run.outcomes) == (7, {})
    assert "enough" in run.stdout


@pytest.mark.slow
def test_xdist_with_gpus_that_no_two_tests_share(suite, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7,GPU-abc")
    suite.write(
        """
        def hold(count, rank):
            devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            assert len(devices) == count and set(devices) <= {"5", "7", "GPU-abc"}
            assert rankrun.current().device == rank % count
            if rank == 0:
                for device in devices:
                    os.mkdir(f"busy-{device}")
                time.sleep(0.2)
                for device in devices:
                    os.rmdir(f"busy-{device}")

        def case(count):
            return pytest.param(count, marks=pytest.mark.ranks(2, backend=None, gpus=count, reuse=count == 2))

        @pytest.mark.parametrize("count", [case(1), case(2), case(3)])
        @pytest.mark.parametrize("turn", range(3))
        def test_gpus(count, turn, rank):
            hold(count, rank)

        @pytest.mark.ranks(2, backend=None, gpus=4)
        def test_too_many():
            pass

        @pytest.mark.xdist_group("one")
        @pytest.mark.ranks(2, backend=None, gpus=0)
        def test_fails(rank, worker_id):
            assert worker_id.startswith("gw") and rankrun.current().device is None
            warnings.warn("a warning")
            assert rank == 0, "only rank 0"
        """
    )
    run = suite.run("-p", "xdist", "-n2", "--dist=loadgroup")
    run.result.assert_outcomes(passed=9, skipped=1, failed=1)
    assert "needs 4 GPUs, and this machine has 3" in run.texts["test_too_many"]
    assert "rank 1: AssertionError: only rank 0" in run.stdout and "UserWarning: a warning" in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize("more", [["--cov-branch"], ["-p", "xdist", "-n1", "--cov-context=test"]], ids=str)
def test_coverage_counts_what_only_one_rank_ran(suite, more, monkeypatch):
    if "--cov-context=test" in more:  # the core that coverage takes from Python 3.14 on has no contexts
        monkeypatch.setenv("COVERAGE_CORE", "ctrace")
    (suite.path / "lib.py").write_text(
        "def pick(rank):\n    if rank == 1:\n        return 'one'\n    return 'other'\n"
        "def failing():\n    return False\n"
        "def decorated():\n    return True\n"
        "def unused():\n    return None\n"
    )
    suite.write(
        """
        import lib

        @pytest.mark.ranks(2, backend=None)
        def test_branch(rank):
            assert lib.pick(rank)

        @pytest.mark.ranks(2, backend=None)
        def test_failing(rank):
            assert rank == 0 or lib.failing()

        class Case(unittest.TestCase):
            @rankrun.testing.ranks(2, backend=None)
            def test_decorated(self):
                lib.decorated()
        """
    )
    run = suite.run("-p", "pytest_cov", "--cov=lib", "--cov-report=json", *more)
    run.result.assert_outcomes(passed=2, failed=1, warnings=0)
    measured = json.loads((suite.path / "coverage.json").read_text())["files"]["lib.py"]
    assert (measured["missing_lines"], measured.get("missing_branches", [])) == ([10], [])


@pytest.mark.slow
def test_time_limits_show_where_each_rank_was(suite):
    suite.write(
        """
        pytestmark = pytest.mark.ranks(2, backend=None)

        @pytest.fixture
        def tidy(rank):
            yield
            open(f"tidied-{rank}", "w").close()

        def dawdle():
            time.sleep(100)

        def test_option(rank, tidy):
            dawdle() if rank else time.sleep(99)

        @pytest.mark.timeout(0.4, method="thread")
        @pytest.mark.ranks(2, backend=None, timeout=90)
        def test_plugin():
            dawdle()

        @pytest.mark.timeout(0.4, func_only=True)
        @pytest.mark.ranks(2, backend=None, timeout=90)
        def test_function_only():
            dawdle()

        @pytest.mark.ranks(2, backend=None, timeout=90)
        def test_longer():
            time.sleep(1.2)
        """
    )
    run = suite.run("-p", "timeout", "--ranks-timeout=1")
    assert run.outcomes.pop("test_longer") == "passed"
    assert list(run.outcomes.values()) == ["failed"] * 3
    for name, seconds in (("test_option", 1), ("test_plugin", 0.4), ("test_function_only", 0.4)):
        assert f"timed out after {seconds:.1f} s" in run.texts[name] and "in dawdle" in run.texts[name]
    assert "time.sleep(99)" in run.texts["test_option"] and "pluggy" not in run.stdout.partition("\n\n")[2]
    assert len(list(suite.path.glob("tidied-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_pytest_leaves_nothing_running(cli, number):
    cli.write(
        """
        import pytest, subprocess, time

        @pytest.fixture
        def tidy():
            yield
            print("tidied")

        @pytest.mark.ranks(2, backend=None)
        def test_it(tidy):
            child = subprocess.Popen(["sleep", "100"], start_new_session=True)
            print("ready")
            time.sleep(100)
        """,
        "test_it.py",
    )
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    started = cli.start("-m", "pytest", "-p", "rankrun", "-s", command=[sys.executable], env=alone)
    started.wait_for("ready", 2)
    family = started.descendants()
    started.signal(number)
    result = started.wait()
    if number == signal.SIGINT:
        assert result.returncode == pytest.ExitCode.INTERRUPTED and result.stdout.count("tidied") == 2
        assert "Traceback" not in result.stderr
        assert not any(map(alive, family))
    until(lambda: not any(map(alive, family)), "the ranks to end", 10)


def test_a_warning_that_no_message_could_hold_is_cut_short(suite):
    suite.write(MARK + "def test_it():\n    warnings.warn('x' * (17 << 20))\n")
    suite.run("--disable-warnings").result.assert_outcomes(passed=1, warnings=1)
