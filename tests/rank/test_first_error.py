"""The first error leads, whatever clean-up code or signal handlers raise after it."""

import pytest

import rankrun

CLEAN_UP_FAILS = """
    def close():
        try:
            {}[0]
        except KeyError:
            raise AssertionError("nothing to close") from None

    def main():
        try:
            raise FileNotFoundError("weights.pt")
        finally:
            close()
"""


def test_a_script_whose_clean_up_fails(cli):
    result = cli.run("-n", 1, "--log-dir=logs", cli.write(CLEAN_UP_FAILS + "    main()"))
    assert result.stderr.splitlines()[0].endswith("raised FileNotFoundError"), result
    assert result.stderr.index("FileNotFoundError: weights.pt") < result.stderr.index(
        "AssertionError: nothing"
    )
    assert [cause["message"] for cause in cli.report()["causes"]] == ["FileNotFoundError: weights.pt"]


def test_a_function_whose_clean_up_fails():
    def main():
        try:
            raise FileNotFoundError("weights.pt")
        finally:
            raise AssertionError("nothing to close")

    with (
        pytest.raises(rankrun.JobFailed, match="nothing to close") as raised,
        rankrun.Launcher(1, backend=None, timeout=60) as launcher,
    ):
        launcher.run(main)
    assert type(raised.value.__cause__) is FileNotFoundError


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_a_test_whose_clean_up_fails(cli, runner):
    tests = {
        "pytest": """
    import pytest
    @pytest.mark.ranks(2, backend=None)
    def test_it():
        main()
    """,
        "unittest": """
    import unittest
    from rankrun.testing import ranks
    class Case(unittest.TestCase):
        @ranks(2, backend=None)
        def test_it(self):
            main()
    """,
    }
    name = cli.write(CLEAN_UP_FAILS + tests[runner], "test_it.py")
    result = cli.python("-m", runner, name, env={"COLUMNS": "200"})
    text = result.stdout + result.stderr
    summary = {"pytest": "test_it - FileNotFoundError: weights.pt\n", "unittest": "weights.pt\n\n-----"}
    assert summary[runner] in text and "nothing to close" in text, result


def test_a_handler_that_raises_at_any_moment_after_the_error(cli):
    """Each rank's timer has another delay, and goes on firing."""
    source = """
    import os, signal, sys
    def handler(_, frame):
        if frame.f_code.co_filename != __file__:
            raise RuntimeError("a worker was killed")
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 1.5 ** int(os.environ["RANK"]) * 5e-6, 0.05)
    raise ValueError("the first error")
    """
    result = cli.run("-n", 16, "--log-dir=logs", "--preload=json", cli.write(source))
    assert {cause["message"] for cause in cli.report()["causes"]} == {"ValueError: the first error"}, result


def test_a_workers_end_leads_though_its_broken_connection_came_first(cli):
    source = """
    import multiprocessing, os, signal, time
    def handler(*_):
        raise RuntimeError("the worker was killed")
    signal.signal(signal.SIGCHLD, handler)
    ours, theirs = multiprocessing.Pipe()
    if not os.fork():
        theirs.close()
        time.sleep(0.1)
        os._exit(1)
    theirs.close()
    ours.recv()
    """
    result = cli.run("-n", 1, "--log-dir=logs", cli.write(source))
    assert [cause["message"] for cause in cli.report()["causes"]] == ["RuntimeError: the worker was killed"]
    assert "EOFError" in result.stderr


def test_exit_handlers_find_the_programs_own_signal_handlers(cli):
    source = """
    import atexit, signal
    signal.signal(signal.SIGALRM, print)
    atexit.register(lambda: print(signal.getsignal(signal.SIGALRM) is print))
    raise ValueError
    """
    assert cli.run("-n", 1, cli.write(source)).stdout.split()[-1] == "True"
