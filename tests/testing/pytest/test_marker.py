"""The marker, its fixtures and its bad input. These suites need no process group."""

import pytest


def test_functions_classes_and_modules_run_on_fresh_ranks(suite):
    suite.write(
        """
        pytestmark = pytest.mark.ranks(2, backend=None)
        runs = []

        def note(name):
            runs.append(name)
            assert runs == [name], "the rank is not fresh"
            with open("seen", "a") as file:
                print(name, os.environ["RANK"], os.environ["WORLD_SIZE"], file=file)

        def test_module(rank, world_size):
            assert (rank, world_size) == (rankrun.current().rank, 2)
            note("module")

        @pytest.mark.ranks(3, backend=None)
        class TestClass:
            def test_class(self):
                note("class")

            @pytest.mark.parametrize("letter", "a")
            @pytest.mark.ranks(1, 2, backend=None)
            def test_own(self, letter):
                note("own")

        @pytest.mark.ranks(1, 2, backend=None)
        class Case(unittest.TestCase):
            def setUp(self):
                self.pid = os.getpid()

            def test_case(self):
                self.assertEqual(self.pid, os.getpid())
                note("case")
        """
    )
    run = suite.run("--strict-markers", "-W", "error")
    assert len(run.outcomes) == 5 and set(run.outcomes.values()) == {"passed"}
    assert sum("ranks1" in name or "ranks2" in name for name in run.outcomes) == 2
    counts = {"module": [2], "class": [3], "own": [1, 2], "case": [1, 2]}
    expected = [f"{name} {rank} {n}" for name in counts for n in counts[name] for rank in range(n)]
    assert sorted(suite.lines("seen")) == sorted(expected)


def test_each_rank_has_its_own_folder_and_all_share_one(suite):
    suite.write(
        """
        @pytest.mark.ranks(2, backend=None)
        @pytest.mark.parametrize("turn", [0, 1])
        def test_folders(rank, tmp_path, shared_tmp_path, turn):
            assert not list(tmp_path.iterdir())
            (tmp_path / "mine").touch()
            (shared_tmp_path / str(rank)).touch(exist_ok=False)
            while len(list(shared_tmp_path.iterdir())) < 2:
                time.sleep(0.01)
        """
    )
    assert suite.run("--basetemp", "base").result.ret == 0
    assert len({path.resolve() for path in suite.path.glob("base/*/*/mine")}) == 4


@pytest.mark.slow
def test_bad_input_is_an_error_of_that_test_alone(suite):
    bad = {
        "0": "whole numbers from 1, not 0",
        "'2'": "not '2'",
        "True": "not True",
        "1, -1": "not -1",
        "": "needs a count",
        "2, gpu=1": "no keyword 'gpu'",
        "2, timeout=0": "timeout in ranks() must be",
        "2, gpus=-1": "gpus in ranks() must be",
        "2, reuse='yes'": "reuse in ranks() must be",
        "2, backend=5": "backend in ranks() must be",
        "2, framework='keras'": "one of torch",
    }
    tests = [f"@pytest.mark.ranks({words})\ndef test_{index}(): pass\n" for index, words in enumerate(bad)]
    tests += ["def test_bare(rank): pass\n", "@pytest.mark.ranks(1, backend=None)\ndef test_good(): pass\n"]
    run = suite.write("".join(tests)).run()
    for index, words in enumerate(bad.values()):
        assert run.outcomes[f"test_{index}"] == "error"
        assert words in run.texts[f"test_{index}"]
    assert "@pytest.mark.ranks(2)" in run.texts["test_bare"]
    assert run.outcomes["test_good"] == "passed"
    assert "Traceback" not in run.stdout and "rankrun/_" not in run.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks-timeout=soon", "--ranks-timeout must be a number of seconds"),
        ("-oranks_timeout=-1", "ranks_timeout must be a number of seconds"),
        ("--ranks-via=ssh", "Name them with --ranks-hosts"),
        ("--ranks-hosts=n[2-1]", "--ranks-hosts: "),
    ],
)
def test_a_bad_option_is_a_usage_error(suite, words, message):
    result = suite.run(words).result
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_ranks_that_collect_other_tests_run_none_of_them(suite):
    suite.write(
        """
        pytestmark = pytest.mark.ranks(2, backend=None)
        first = not os.path.exists("collected")
        open("collected", "w").close()

        @pytest.mark.parametrize("word", ["here" if first else "there"])
        def test_id(word):
            open("ran", "w").close()

        @pytest.mark.parametrize("case", [["a"], ["b"]][:: 1 if first else -1])
        def test_value(case):
            open("ran", "w").close()

        def test_same():
            pass
        """
    )
    suite.write(
        """
        assert not os.path.exists("imported"), "imported twice"
        open("imported", "w").close()

        @pytest.mark.ranks(1, backend=None)
        def test_broken():
            pass
        """,
        "test_other.py",
    )
    run = suite.run()
    assert "only by pytest: test_id[here]" in run.texts["test_id[here]"]
    assert "only on the ranks: test_id[there]" in run.texts["test_id[here]"]
    assert "here: case=['a']" in run.texts["test_value[case0]"]
    assert "imported twice" in run.texts["test_broken"]
    assert run.outcomes.pop("test_same") == "passed"
    assert set(run.outcomes.values()) == {"error"}
    assert not (suite.path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "check", "why"),
    [
        ("PORT = os.environ.get('MASTER_PORT')", "PORT == os.environ['MASTER_PORT']", "reads MASTER_PORT"),
        (
            "import threading; t = threading.Thread(target=time.sleep, args=[99], daemon=True); t.start()",
            "t.is_alive()",
            "leaves threads",
        ),
        (
            "import atexit, tempfile; d = tempfile.mkdtemp(dir='.'); atexit.register(os.rmdir, d)",
            "os.path.isdir(d)",
            "registers work",
        ),
    ],
    ids=["variable", "thread", "atexit"],
)
def test_a_module_that_cannot_be_forked_is_collected_by_each_rank(suite, code, check, why):
    tests = "\n@pytest.mark.ranks(2, backend=None)\n@pytest.mark.parametrize('turn', [0, 1])\n"
    suite.write(f"{code}{tests}def test_unfit(rank, turn):\n    assert {check}\n", "test_a.py")
    suite.write(f"PID = os.getpid(){tests}def test_fit(turn):\n    assert PID != os.getpid()\n", "test_b.py")
    run = suite.run()
    run.result.assert_outcomes(passed=4)
    assert f"test_a.py {why}" in run.stdout


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("import atexit; atexit.register(int)", "a conftest file or plugin registers work for its exit"),
        ("os.environ.get('MASTER_PORT')", "collection reads MASTER_PORT"),
    ],
    ids=["exit", "variable"],
)
def test_a_conftest_file_that_cannot_be_forked_is_warned_of_once(suite, code, why):
    suite.write(code, "conftest.py")
    for name in "ab":
        suite.write("@pytest.mark.ranks(1, backend=None)\ndef test_it(): pass", f"test_{name}.py")
    run = suite.run()
    run.result.assert_outcomes(passed=2, warnings=1)
    assert f"which is slower, because {why}" in run.stdout


@pytest.mark.parametrize("file", ["test_it.py", "conftest.py"])
def test_a_file_that_reads_its_rank_is_collected_once_for_each_rank(suite, file):
    reads = "SEEN = os.environ.get('RANK'), os.getpid()\n"
    test = """
@pytest.mark.ranks(2, backend=None)
@pytest.mark.parametrize("turn", range(3))
def test_it(rank, turn):
    assert SEEN[0] == str(rank) and SEEN[1] != os.getpid()
    with open("seen", "a") as file:
        print(*SEEN, file=file)
"""
    suite.write(reads * (file == "conftest.py"), "conftest.py")
    suite.write((reads if file == "test_it.py" else "from conftest import SEEN\n") + test)
    suite.run().result.assert_outcomes(passed=3, warnings=0)
    assert len(set(suite.lines("seen"))) == 2


def test_what_a_module_made_or_seeded_at_import_is_there_on_every_rank(suite, monkeypatch):
    suite.write(
        """
        import random, tempfile
        folder = tempfile.TemporaryDirectory()
        random.seed(7)

        @pytest.mark.ranks(2, backend=None)
        @pytest.mark.parametrize("turn", [0, 1])
        def test_it(turn):
            assert os.path.isdir(folder.name)
            assert random.random() == random.Random(7).random()
        """
    )
    monkeypatch.setenv("TMPDIR", str(suite.pytester.mkdir("temp")))
    suite.run().result.assert_outcomes(passed=2, warnings=0)
    assert not list(suite.path.glob("temp/tmp*"))


def test_a_suite_without_the_marker_loads_only_the_plugin(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    suite.write(
        """
        def test_it():
            ours = {name for name in sys.modules if name.startswith("rankrun.")}
            assert ours == {"rankrun._testing", "rankrun._testing.pytest", "rankrun._testing.pytest.plugin"}
            assert "torch" not in sys.modules
        """
    )
    suite.pytester.runpytest_subprocess(timeout=60).assert_outcomes(passed=1)


@pytest.mark.slow
def test_a_long_suite_keeps_one_template_and_gains_no_descriptors(suite):
    suite.write(
        """
        import psutil
        COLLECTOR = os.getpid()

        def census():
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            return {process.pid: process.num_fds() for process in family}

        @pytest.mark.ranks(2, backend=None)
        def test_first():
            pass

        def test_before():
            global before
            before = census()
            os.environ["LEAKED"] = "1"
            os.chdir("/")

        @pytest.mark.ranks(2, backend=None)
        @pytest.mark.parametrize("turn", range(40))
        def test_many(turn):
            assert "LEAKED" not in os.environ and os.path.exists("test_it.py")

        def test_after():
            assert census() == before
        """
    )
    suite.run().result.assert_outcomes(passed=43)
