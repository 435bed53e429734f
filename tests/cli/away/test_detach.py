"""--detach on this machine, and the commands that take the job's id before and after its end."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from support.waiting import alive, until

from rankrun._records import detached, pruning
from rankrun._records.run_id import RUN_ID

SCRIPT = """
    import os, sys, time
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("up", rank, attempt, repr(sys.stdin.read()), os.environ.get("TOKEN", "")[::-1], flush=True)
    while not os.path.exists("go") or rank != "1": time.sleep(0.02)
    raise ValueError("bad batch " + attempt)
"""


def listed(cli, *job):
    return json.loads(cli.run("ps", "--json", *job).ok().stdout)


def test_a_job_goes_on_alone_and_all_that_it_would_have_shown_is_kept(cli, state):
    reader, writer = os.pipe()  # as a shell's $(...) or a CI runner leaves open
    words = ("--detach", "-n", 2, "--max-restarts", 1, "--env", "TOKEN=s3cret", "--log-dir", os.devnull)
    started = cli.start(*words, cli.write(SCRIPT), stdin=subprocess.PIPE, pass_fds=[writer])
    os.close(writer)
    result = started.wait().ok()
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    job = result.stdout.removesuffix("\n")
    assert RUN_ID.fullmatch(job) and result.stderr == ""

    [running] = listed(cli)
    driver = psutil.Process(running["pid"])
    assert (running["id"], len(running["ranks"])) == (job, 2) and os.getsid(driver.pid) == driver.pid
    assert "s3cret" not in " ".join(driver.cmdline())
    early = cli.run("report", job)
    assert early.returncode == 1 and "has not ended" in early.stderr

    follower = cli.start("logs", "-f", job[-6:]).wait_for("terc3s", 2)
    assert "Ranks 0-1 are at script.py:4" in cli.run("stacks", job).ok().stdout
    (cli.folder / "go").touch()
    shown = follower.wait().ok().stdout
    assert "[rank 1] up 1 0 '' terc3s\n" in shown and "Restart 1 of 1 follows" in shown
    report = cli.run("report").ok().stdout
    assert "ValueError: bad batch 1" in report and shown.endswith(report)
    assert cli.run("logs").ok().stdout == shown
    assert json.loads(cli.run("report", job, "--json").ok().stdout)["causes"][0]["ranks"] == [1]

    [ended] = listed(cli, job)
    assert (ended["state"], ended["status"], ended["exit_code"]) == ("ended", "failed", 1)
    assert "has ended already" in cli.run("stop", job).ok().stdout
    assert "has ended" in cli.run("stacks", job).stderr
    assert not any(b"s3cret" in path.read_bytes() for path in state.rglob("*") if path.is_file())
    until(lambda: not alive(driver.pid))


def test_after_stop_the_report_is_there_and_a_killed_rankrun_is_told_from_a_running_one(cli):
    stopped, killed = (cli.run("--detach", cli.write(SCRIPT)).ok().stdout.strip() for _ in range(2))
    pids = [pid for job in listed(cli) for pid in (job["pid"], job["ranks"][0]["pid"])]
    assert len(pids) == 4
    cli.run("stop", stopped).ok()
    assert "interrupted by SIGTERM" in cli.run("report", stopped).ok().stdout
    follower = cli.start("logs", "-f", killed).wait_for("up")
    os.kill(pids[2], signal.SIGKILL)
    assert follower.wait().ok().stdout == "up 0 0 '' \n"
    result = cli.run("report", killed)
    assert result.returncode == 1 and "Was its rankrun killed?" in result.stderr
    until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["absent.py"], 2, "there is no script 'absent.py'"),
        (["--log-dir", "/proc/logs", "-c", "0"], 2, "cannot write logs in /proc/logs"),
        (["--no-python", "absent-command"], 125, "cannot run absent-command"),
    ],
)
def test_a_job_that_cannot_start_says_so_and_prints_no_id(cli, words, status, said):
    result = cli.run("--detach", *words)
    assert (result.returncode, result.stdout) == (status, "") and said in result.stderr, result


def test_a_program_that_fails_at_once_has_started_all_the_same(cli):
    job = cli.run("--detach", "--no-python", "false").ok().stdout.strip()
    cli.run("logs", "-f", job).ok()
    assert json.loads(cli.run("report", "--json", job).ok().stdout)["exit_code"] == 1


def test_ctrl_c_before_the_id_stops_the_job(cli):
    """The stand-in for ssh never logs in, so the start goes on until it is interrupted."""
    ssh = cli.write("touch called; exec cat >/dev/null", "ssh.sh")
    started = cli.start("--detach", "--hosts", "slow", "--cmd", f"sh {ssh}", "-c", "0")
    until((cli.folder / "called").exists)
    started.signal(signal.SIGINT)
    result = started.wait()
    assert (result.returncode, result.stdout) == (130, "") and "was interrupted" in result.stderr, result


def test_the_report_of_an_ordinary_job_is_what_its_console_showed(cli):
    shown = cli.run("--log-dir=logs", "-c", "raise KeyError('é')").stderr
    assert cli.run("report").ok().stdout == shown
    failed = cli.report()
    first = min(os.listdir(os.path.join(os.environ["XDG_STATE_HOME"], "rankrun/jobs")))
    cli.run("--log-dir=logs", "--no-python", "true").ok()
    assert "succeeded" in cli.run("report").ok().stdout
    assert json.loads(cli.run("report", "--json", first).ok().stdout) == failed


def test_only_the_consoles_of_old_and_ended_jobs_are_pruned(state):
    jobs = [detached.DetachedJob(f"20260101-{second:06d}-abcdef") for second in range(pruning.KEPT_JOBS + 2)]
    for job in jobs:
        for fd in job.create(one_file=True):
            os.close(fd)
        job.begin(detached.registry.entry_for(job.id, "job", "", os.getpid()))
    for job in jobs[1:]:
        job.end(0, None)
    detached.prune_detached()
    assert detached.detached_jobs() == [job.id for job in jobs if job != jobs[1]]


def test_torchruns_stand_in_refuses_what_it_would_pass_over(cli):
    result = cli.python("-m", "rankrun.compat.torchrun", "--on", "login", "-c", "print('ran here')")
    assert (result.returncode, result.stdout) == (
        2,
        "",
    ) and "--on is for the rankrun command" in result.stderr
