"""Stalls, --hang-timeout and patience where there is no torch to ask."""

import signal
import sys

import psutil
import pytest
from support.waiting import until

import rankrun

HASTY = (
    "from rankrun._observers.diagnosis import stalls; stalls.NOTE_AFTER = 1\n"
    "from rankrun._cli.main import main; main()"
)


@pytest.mark.slow
def test_ranks_that_all_stand_still_get_one_note_and_go_on(cli):
    script = cli.write("import threading\nthreading.Event().wait(4)\n")
    result = cli.run("-n", 3, script, command=[sys.executable, "-c", HASTY]).ok()
    assert result.stderr.count("no rank has made progress") == 1, result
    assert "Ranks 0-2 are at script.py:2 in <module>" in result.stderr


@pytest.mark.parametrize(
    "words, place",
    [
        (["-c", "import time; time.sleep(600)"], "at <string>:1"),
        (["-c", "import ctypes; ctypes.PyDLL(None).sleep(600)"], "holding the GIL at <string>:1"),
        (["-c", "import os; os.kill(os.getpid(), 19)"], "stopped by a signal at <string>:1"),
        (["--no-python", "sleep", 600], "no Python stack"),
    ],
)
def test_a_hang_timeout_ends_a_job_in_which_nothing_moves(cli, words, place):
    result = cli.run("-n", 2, "--hang-timeout", 1, "--log-dir", "logs", *words)
    assert result.returncode == 124 and place in result.stderr and "--hang-timeout" in result.stderr, result
    assert "most recent call first" not in result.stderr
    assert [(cause["kind"], cause["ranks"]) for cause in cli.report()["causes"]] == [("hang", [0, 1])]


SPIN = "import time\ndef spin():\n    end = time.time() + 3\n    while time.time() < end: pass\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(30): time.sleep(0.1)",
        "import threading; thread = threading.Thread(target=spin); thread.start(); thread.join()",
        "import os; os.wait() if os.fork() else spin()",
        "import os; os.system('for i in 1 2 3 4 5 6 7 8 9 10; do echo .; sleep 0.3; done')",
    ],
    ids=["a loop", "a thread", "a child", "output"],
)
def test_any_progress_on_any_rank_is_no_hang(cli, code):
    script = cli.write(
        f"{SPIN}import os\nif os.environ['RANK'] == '0':\n    {code}\nelse:\n    time.sleep(3.6)\n"
    )
    assert cli.run("-n", 2, "--hang-timeout", 1.5, script).ok().stderr == ""


@pytest.mark.slow
def test_patience_lasts_for_its_block(cli):
    script = cli.write(
        """
        import time, rankrun
        with rankrun.patience(600):
            with rankrun.patience(0.1):
                pass
            time.sleep(3)
        print("spared", flush=True)
        time.sleep(600)
        """
    )
    result = cli.run("--hang-timeout", 1, script)
    assert (result.returncode, result.stdout) == (124, "spared\n"), result


def test_patience_runs_out(cli):
    code = "import time, rankrun\nwith rankrun.patience(1): time.sleep(600)"
    assert cli.run("--hang-timeout", 1, "-c", code).returncode == 124


def test_patience_outside_a_job_only_checks_its_argument():
    with rankrun.patience(5):
        pass
    for bad in (-1, "5", None, float("nan")):
        with pytest.raises(ValueError, match="number of seconds"), rankrun.patience(bad):
            pass


@pytest.mark.slow
def test_time_in_which_the_whole_job_was_stopped_counts_against_no_limit(cli):
    code = "import os, time\nprint('up', flush=True)\nwhile not os.path.exists('finish'): time.sleep(0.05)"
    job = cli.start("--timeout", 5, "--hang-timeout", 3, "-c", code).wait_for("up")
    everyone = [driver := psutil.Process(job.pid), *driver.children(recursive=True)]
    for process in everyone:
        process.suspend()
    cli.run(5, command=["sleep"])
    for process in everyone:
        process.resume()
    cli.write("", "finish")
    job.wait().ok()


@pytest.mark.slow
def test_time_spent_suspended_is_no_hang(cli):
    code = "import time\nprint('up', flush=True)\nfor _ in range(20): time.sleep(0.1)"
    job = cli.start("--hang-timeout", 1, "-c", code).wait_for("up")
    job.signal(signal.SIGTSTP)
    until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    cli.run(2.5, command=["sleep"])
    job.signal(signal.SIGCONT)
    job.wait().ok()
