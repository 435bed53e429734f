"""What a successful job leaves running goes on, as it would after python, and can be found and ended."""

import gzip
import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from support.waiting import alive, until

import rankrun

# The child outlives its rank in a session of its own, and prints when it is told to.
LEAVER = """
    import os, subprocess
    child = "until [ -e speak ]; do sleep 0.05; done; echo late $RANK; exec sleep 600"
    print("child", subprocess.Popen(["sh", "-c", child, "a-secret"], start_new_session=True).pid)
"""


@pytest.fixture
def own(tmp_path):
    """So that no other test's jobs are listed."""
    return {"XDG_STATE_HOME": str(tmp_path / "state")}


def children_of(result):
    return [psutil.Process(int(pid)) for pid in re.findall(r"child (\d+)", result.stdout)]


def test_a_child_that_needs_a_moment_finishes_before_the_job_does(cli):
    source = """
    import subprocess
    packer = subprocess.Popen("(cat; sleep 0.5) | gzip > out.gz", shell=True, stdin=subprocess.PIPE)
    packer.stdin.write(b"line\\n" * 100_000)
    """
    assert cli.run(cli.write(source)).ok().stderr == ""
    assert gzip.decompress((cli.folder / "out.gz").read_bytes()) == b"line\n" * 100_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "stop"),
    [("--cold", []), ("--preload=json", ["--force"]), ("--keep-warm=60", [])],
    ids=["cold", "warm", "kept"],
)
def test_leftovers_go_on_and_are_named_logged_listed_and_stopped(cli, own, start, stop):
    # Through a pipe, whose reader would wait for any process that still held it.
    piped = ["sh", "-c", '"$@" 2>&1 | cat', "sh"]
    result = cli.run("-n", 2, "--log-dir=logs", start, cli.write(LEAVER), prefix=piped, env=own).ok()
    children = children_of(result)
    assert len(children) == 2 and all(map(alive, children)) and cli.report()["status"] == "ok"
    [note] = [line for line in result.stdout.splitlines() if line.startswith("rankrun:")]
    assert f"sh (pid {children[0].pid})" in note and "a-secret" not in note
    (cli.folder / "speak").touch()
    for rank in (0, 1):
        log = cli.folder / f"logs/rank-{rank}.log"
        until(lambda: f"late {rank}" in log.read_text(), "its output to reach the log")  # noqa: B023
    [entry] = json.loads(cli.run("ps", "--json", env=own).ok().stdout)
    assert (entry["kind"], entry["state"]) == ("leftovers", "running")
    cli.run("stop", re.search(r"`rankrun stop (\S+)`", note)[1], *stop, env=own).ok()
    assert not any(map(alive, children))
    assert cli.run("ps", "--json", env=own).ok().stdout.strip() == "[]"


def test_nothing_stays_once_the_leftovers_have_ended(cli, own, no_leaks):
    [child] = children_of(cli.run(cli.write(LEAVER), env=own).ok())
    os.killpg(child.pid, signal.SIGKILL)
    assert no_leaks.end_leaked_processes() == []
    assert cli.run("ps", "--json", env=own).ok().stdout.strip() == "[]"


@pytest.mark.slow
def test_under_a_scheduler_they_get_the_grace_and_a_signal_ends_them(cli, own):
    source = LEAVER.replace("until [ -e speak ]; do sleep 0.05; done", "sleep 4")
    job = cli.start("--grace=600", cli.write(source), env={**own, "PBS_JOBID": "7"}).wait_for("late 0")
    children = children_of(job)
    job.signal(signal.SIGTERM)
    assert job.wait().returncode == 143 and not any(map(alive, children))


@pytest.mark.slow
def test_a_launcher_goes_on_and_a_later_failure_spares_them(cli):
    def leave():
        import subprocess

        return subprocess.Popen(["sleep", "600"]).pid

    with rankrun.Launcher(1, backend=None) as launcher:
        child = psutil.Process(*launcher.run(leave))
        with pytest.raises(rankrun.JobFailed, match="ZeroDivisionError"):
            launcher.run(divmod, 1, 0)
    assert alive(child)
    child.kill()


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("ending", ["failure", "no grace", "rankrun killed"])
def test_shared_memory_is_given_back(cli, ending):
    source = """
    import os, signal, time, torch
    signal.signal(signal.SIGTERM, lambda *_: None if os.environ["STUBBORN"] else os._exit(1))
    torch.multiprocessing.set_sharing_strategy("file_system")
    tensor = torch.ones(8).share_memory_()
    print("pid", os.getpid())
    while not (os.environ["RANK"] == "1" and os.path.exists("fail")):
        time.sleep(0.01)
    os._exit(3)
    """
    grace = 0 if ending == "no grace" else 600
    job = cli.start("-n", 2, f"--grace={grace}", cli.write(source), env={"STUBBORN": "" if grace else "1"})
    job.wait_for("pid ", 2)
    pids = re.findall(r"pid (\d+)", job.stdout)
    files = [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
    assert len(files) == 2
    job.signal(signal.SIGKILL) if ending == "rankrun killed" else (cli.folder / "fail").touch()
    job.wait()
    until(lambda: not any(file.exists() for file in files), "the files to be removed", 20)
