"""What happens to a job while a node's template is still importing, and that node has no ranks yet."""

import os
import signal

import pytest
from support.waiting import until

# It holds up only a node that has the variable.
GATED = """
    import os, time
    if os.environ.get("HOLD"):
        open("importing", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)
"""
MEETS = """
    import os, time
    open("here-" + os.environ["RANK"], "w").close()
    while not (os.path.exists("here-0") and os.path.exists("here-1")):
        time.sleep(0.1)
"""
HOLD = {"HOLD": "1"}


@pytest.fixture(autouse=True)
def library(cli, monkeypatch):
    cli.write(GATED, "site-packages/gated.py")
    monkeypatch.setenv("PYTHONPATH", str(cli.folder / "site-packages"))


def held(cli, *words, **options):
    job = cli.start(*words, env=HOLD, **options)
    until(lambda: (cli.folder / "importing").exists() or job.popen.poll() is not None, "the import to begin")
    assert (cli.folder / "importing").exists(), job.wait()
    return job


def release(cli):
    (cli.folder / "go").touch()


@pytest.fixture
def nodes(cli, port):
    """Starts two nodes of one rank each. The second stays in its import."""

    def start(code, *words):
        job = ("--nnodes", 2, "--master-port", port, *words, "-c", f"import gated\n{code}")
        return cli.start("--node-rank", 0, "--log-dir=logs", *job), held(cli, "--node-rank", 1, *job)

    return start


def test_input_for_a_remote_rank_waits_for_it(cli):
    cli.write('#!/bin/sh\nwhile [ "$1" != localhost ]; do shift; done; shift\nexec sh -c "$*"\n', "login")
    (cli.folder / "login").chmod(0o755)
    cli.write("".join(f"{number}\n" for number in range(100_000)), "input")
    code = "import gated, sys; print(list(map(int, sys.stdin)) == list(range(100_000)))"
    with open(cli.folder / "input") as text:
        job = held(cli, "--via=ssh", "--cmd=./login", "--hosts=localhost", "-c", code, stdin=text)
        until(lambda: os.lseek(text.fileno(), 0, os.SEEK_CUR), "some of the input to be sent")
    release(cli)
    assert job.wait(30).ok().stdout == "True\n"


def test_a_users_signal_does_not_kill_the_ranks_that_start_later(cli):
    job = held(cli, "-n", 2, "-c", "import gated, time; time.sleep(0.2); print('done')")
    job.signal(signal.SIGUSR1)
    # The answer shows that the signal has been dealt with.
    until(lambda: "Ranks 0-1 are still starting" in cli.run("stacks").stdout, "the job to be listed")
    release(cli)
    assert job.wait().ok().lines == ["done", "done"]


def test_the_timeout_counts(cli):
    result = cli.run("-n", 2, "--timeout=0.5", "-c", "import gated", env=HOLD)
    assert result.returncode == 124 and "had not started yet" in result.stderr, result


@pytest.mark.slow
def test_neither_the_start_timeout_nor_the_hang_timeout_counts(cli, nodes):
    code = """
import os, time
print("began")
if os.environ["RANK"] == "0":
    time.sleep(3)
    open("go", "w").close()
"""
    for job in nodes(code, "--start-timeout=2.5", "--hang-timeout=1"):
        assert job.wait().ok().stdout == "began\n"


def test_another_nodes_failure_ends_the_job_without_waiting(cli, nodes):
    code = "import os, time\nwhile not os.path.exists('importing'): time.sleep(0.01)\nraise KeyError(7)"
    results = [job.wait() for job in nodes(code)]
    assert [result.returncode for result in results] == [1, 1], results
    report = cli.report()
    assert [(cause["ranks"], cause["message"]) for cause in report["causes"]] == [([0], "KeyError: 7")]
    assert report["ranks"][1]["pid"] is None


def test_a_restart_imports_anew(cli, nodes):
    code = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists("importing"):
        time.sleep(0.01)
    sys.exit(3)
open("go", "w").close()
print("second attempt")
"""
    for job in nodes(code, "--max-restarts=1"):
        assert job.wait().ok().stdout == "second attempt\n"
    assert cli.report()["start"]["preloaded"] == ["gated"]


@pytest.mark.slow
def test_a_peer_that_gives_up_waiting_names_the_ranks_that_were_starting(cli, nodes):
    code = "raise RuntimeError('c10d: Timed out after 1 seconds waiting for clients. 1/2 clients joined.')"
    for job in nodes(code):
        assert job.wait().returncode == 1
    [cause] = cli.report()["causes"]
    assert (cause["kind"], cause["ranks"], cause["message"]) == ("hang", [1], "was still starting")


def test_an_import_may_wait_for_the_other_ranks(cli):
    cli.write(MEETS, "site-packages/meets.py")
    assert cli.run("-n", 2, "-c", "import meets; print('met')").ok().lines == ["met", "met"]


@pytest.mark.slow
def test_an_import_that_hangs_comes_to_the_hang_timeout(cli):
    cli.write("import time\ntime.sleep(600)", "site-packages/stuck.py")
    result = cli.run("-n", 2, "--hang-timeout=1", "-c", "import stuck")
    assert result.returncode == 124 and "the ranks start cold" in result.stderr, result
    assert 'stuck.py", line 2' in result.stderr


@pytest.mark.slow
def test_a_long_import_that_goes_on_is_waited_for(cli):
    source = (
        "import time\nheld = []\nfor _ in range(28):\n    held.append(b'x' * 500_000)\n    time.sleep(0.5)"
    )
    cli.write(source, "site-packages/from_afar.py")
    assert cli.run("-n", 2, "--log-dir=logs", "-c", "import from_afar").ok().stderr == ""
    assert cli.report()["start"]["preloaded"] == ["from_afar"]
