"""rankrun.testing.ranks, under unittest and under pytest."""

import re

import pytest

CASES = """
    import tempfile, threading
    from unittest import mock
    on_two = rankrun.testing.ranks(2, backend=None)

    def rank():
        return rankrun.current().rank

    def note(*words):
        with open("seen", "a") as file:
            print(*words, file=file)

    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.caller, cls.class_lock = os.getpid(), threading.Lock()

        def setUp(self):
            note("setUp", self._testMethodName)
            self.folder, self.lock, self.call = tempfile.TemporaryDirectory(), threading.Lock(), self.id
            self.addCleanup(self.folder.cleanup)

        @on_two
        def test_sees_self(self):
            self.assertNotEqual(self.caller, os.getpid())
            self.assertTrue(os.path.isdir(self.folder.name) and self.call().endswith("test_sees_self"))
            self.addCleanup(note, "cleanup", rank())
            print("printed by", rank())

        @on_two
        def test_unpicklable(self):
            self.lock.acquire()

        @on_two
        def test_fails(self):
            self.assertEqual([rank()], [0])

        @on_two
        def test_raises(self):
            rank() and {}["key"]

        @on_two
        def test_skips(self):
            rank() and self.skipTest("the reason")

        @unittest.expectedFailure
        @on_two
        def test_expected(self):
            self.assertEqual(rank(), 0)

        @on_two
        @unittest.expectedFailure
        def test_unexpected(self):
            pass

        @unittest.expectedFailure
        @rankrun.testing.ranks(2, backend=None, timeout=0.5)
        def test_time_out(self):
            time.sleep(100)

        @on_two
        def test_crashes(self):
            rank() and os.abort()

        @rankrun.testing.ranks(1, backend=None, gpus=64)
        def test_gpus(self):
            pass

        @rankrun.testing.ranks(0)
        def test_zero(self):
            pass

        @rankrun.testing.ranks
        def test_bare(self):
            pass

        @rankrun.testing.ranks(2, gpu=1)
        def test_keyword(self):
            pass

        @on_two
        @mock.patch("os.getlogin", return_value="someone")
        def test_patched(self, patched):
            self.assertEqual(os.getlogin(), "someone")

    @rankrun.testing.ranks(2, backend=None, reuse=True)
    class Kept(unittest.TestCase):
        def test_first(self):
            note("pid", os.getpid())

        def test_second(self):
            note("pid", os.getpid())

    if __name__ == "__main__":
        unittest.main()
"""
PASSING = ("test_sees_self", "test_patched", "test_first", "test_second")


def check_what_ran(suite):
    seen = suite.lines("seen")
    assert seen.count("setUp test_sees_self") == 1 and {"cleanup 0", "cleanup 1"} <= set(seen)
    assert len({line for line in seen if line.startswith("pid")}) == 2


def check_texts(text):
    for part in (
        "Lists differ: [1] != [0]",
        "this failure is from rank 1 of 2",
        "self.assertEqual([rank()], [0])",
        "KeyError: 'key'",
        "self.lock did not reach the ranks",
        "time.sleep(100)",
        "SIGABRT",
        "whole numbers from 1, not 0",
        "needs a count of ranks",
        "no keyword 'gpu'",
    ):
        assert part in text
    assert "rankrun/_testing" not in text


@pytest.mark.parametrize("words", [["-m", "unittest", "-v"], ["test_it.py", "-v"]], ids=["module", "script"])
def test_under_unittest_without_pytest(suite, cli, words):
    suite.write(CASES)
    source = (suite.path / "test_it.py").read_text()
    (suite.path / "test_it.py").write_text(source.replace("import pytest, rankrun", "import rankrun"))
    (suite.path / "pytest.py").write_text("raise SystemExit('pytest was imported')")
    result = cli.python(*words, cwd=suite.path)
    outcomes = dict(
        re.findall(r"^(test_\w+) \(.*\) \.\.\. (ok|FAIL|ERROR|skipped|\w+ \w+)", result.stderr, re.M)
    )
    assert outcomes == {
        **dict.fromkeys(PASSING, "ok"),
        **dict.fromkeys(("test_fails", "test_time_out", "test_crashes"), "FAIL"),
        **dict.fromkeys(
            ("test_raises", "test_unpicklable", "test_zero", "test_bare", "test_keyword"), "ERROR"
        ),
        **dict.fromkeys(("test_skips", "test_gpus"), "skipped"),
        "test_expected": "expected failure",
        "test_unexpected": "unexpected success",
    }, result
    assert "--- stdout of rank 1 ---\nprinted by 1" in result.stdout
    check_texts(result.stderr)
    check_what_ran(suite)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_under_pytest(suite, mode):
    suite.write(CASES, "some-folder/test_it.py")
    suite.write(
        """
        @pytest.mark.xfail
        @rankrun.testing.ranks(1, backend=None, timeout=0.3)
        def test_marked():
            time.sleep(100)

        @rankrun.testing.ranks(2, backend=None)
        def test_function(tmp_path):
            assert tmp_path.is_dir()
        """,
        "test_functions.py",
    )
    run = suite.run("--import-mode", mode)
    assert {name: word for name, word in run.outcomes.items() if word != "failed"} == {
        **dict.fromkeys((*PASSING, "test_function"), "passed"),
        **dict.fromkeys(("test_skips", "test_gpus"), "skipped"),
        "test_expected": "xfailed",
    }
    check_texts(run.stdout)
    check_what_ran(suite)


@pytest.mark.slow
@pytest.mark.torch
def test_subtests_and_waiting_peers(suite, cli):
    suite.write(
        """

        def total():
            value = torch.ones(1)
            dist.all_reduce(value)
            return value.item()

        class Case(unittest.TestCase):
            @rankrun.testing.ranks(1, 3)
            def test_counts(self):
                self.assertEqual(total(), 1)

            @rankrun.testing.ranks(2)
            def test_subtests(self):
                self.assertEqual(globals(), vars(sys.modules[__name__]))
                for word in ("good", "bad", "skip", "worse"):
                    with self.subTest("trial", word=word):
                        self.assertEqual(total(), 2)
                        word == "skip" and self.skipTest("the reason")
                        self.assertFalse(dist.get_rank() == 1 and word != "good")

            @rankrun.testing.ranks(2)
            def test_failure(self):
                self.assertEqual(dist.get_rank(), 0, "the cause")
                total()

            @rankrun.testing.ranks(2)
            def test_skip(self):
                dist.get_rank() == 0 and self.skipTest("the reason")
                total()
        """,
        torch=True,
    )
    result = cli.python("-m", "unittest", cwd=suite.path)
    failures = re.findall(r"^(?:FAIL|ERROR): (\w+) \(\S+\) ?(.*)", result.stderr, re.M)
    assert failures == [
        ("test_counts", "(ranks=3)"),
        ("test_failure", ""),
        ("test_subtests", "[trial] (word='bad')"),
        ("test_subtests", "[trial] (word='worse')"),
    ], result
    assert "FAILED (failures=4, skipped=2)" in result.stderr and "closed by peer" not in result.stderr
