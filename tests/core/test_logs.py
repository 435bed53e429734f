"""A job's folder: the ranks' logs, report.json, and what becomes of earlier jobs'."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from rankrun._driver import logs

ECHO = ["--no-python", "sh", "-c", 'echo "$0 $RANK"']


def test_each_rank_has_a_log_of_both_streams_without_labels(cli):
    script = "echo out $RANK; echo err $RANK >&2"
    cli.run("-n", 2, "--label", "--log-dir", "new/logs", "--no-python", "sh", "-c", script).ok()
    folder = cli.folder / "new/logs"
    assert sorted(os.listdir(folder)) == ["rank-0.log", "rank-1.log", "report.json"]
    for rank in range(2):
        assert sorted((folder / f"rank-{rank}.log").read_text().splitlines()) == [
            f"err {rank}",
            f"out {rank}",
        ]


def test_the_report_of_a_good_job(cli):
    result = cli.run("-n", 2, "--log-dir=logs", "--no-python", "sh", "-c", "echo $RANK $$").ok()
    report = cli.report()
    seconds = [rank.pop("seconds") for rank in report["ranks"]]
    assert all(0 <= value < 120 for value in seconds)
    assert {rank.pop("host") for rank in report["ranks"]} <= {"localhost", socket.gethostname()}
    ranks = [
        {
            "rank": rank,
            "local_rank": rank,
            "pid": pid,
            "exit_code": 0,
            "signal": None,
            "log": str(cli.folder / f"logs/rank-{rank}.log"),
        }
        for rank, pid in (map(int, line.split()) for line in result.lines)
    ]
    assert report == {
        "format": 1,
        "exit_code": 0,
        "status": "ok",
        "causes": [],
        "ranks": ranks,
        "attempts": [],
    }


def test_the_report_and_the_log_of_a_failed_job(cli):
    code = "import os, time\nif os.environ['RANK'] == '1': raise KeyError('k')\ntime.sleep(600)"
    result = cli.run("-n", 2, "--log-dir=logs", "--env=GIVEN=s3cret", "-c", code, env={"TOKEN": "s3cret"})
    report = cli.report()
    assert [(rank["exit_code"], rank["signal"]) for rank in report["ranks"]] == [(None, 15), (1, None)]
    assert set(report["causes"][0]) == {"ranks", "host", "message", "traceback", "kind"}
    assert (cli.folder / "logs/rank-1.log").read_text().count("KeyError: 'k'") == 1
    assert not any(
        "s3cret" in text for text in [result.stderr, *map(Path.read_text, cli.folder.glob("logs/*"))]
    )


def test_by_default_logs_are_private_and_outside_the_working_folder(cli):
    result = cli.run("-c", "print('kept'); exit(3)")
    folder = Path(re.search(r"Logs: (.*)", result.stderr)[1])
    assert folder.is_relative_to(os.environ["XDG_STATE_HOME"]) and os.listdir(cli.folder) == []
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (folder / "rank-0.log").read_text().startswith("kept\n") and (folder / "report.json").exists()


def test_a_job_runs_where_there_is_no_home_to_write_in(cli):
    env = {"XDG_STATE_HOME": None, "HOME": "/proc/none", "TMPDIR": str(cli.folder)}
    assert f"Logs: {cli.folder}/" in cli.run("-c", "exit(3)", env=env).stderr
    assert cli.run("-c", "print(1)", env=env | {"TMPDIR": "/proc/none"}).ok().stdout == "1\n"


def test_earlier_jobs_are_rotated_aside_and_the_users_files_stay(cli):
    cli.write("mine", "logs/rank-notes.log")
    cli.run("-n", 3, "--log-dir=logs", *ECHO, "job 0").ok()
    for job in range(1, logs.KEPT_EARLIER + 2):
        cli.run("--log-dir=logs", *ECHO, f"job {job}").ok()
    folder = cli.folder / "logs"
    assert sorted(os.listdir(folder)) == ["earlier", "rank-0.log", "rank-notes.log", "report.json"]
    found = [log.read_text() for log in [*sorted(folder.glob("earlier/*/rank-*.log")), folder / "rank-0.log"]]
    assert found == [f"job {job} 0\n" for job in range(1, logs.KEPT_EARLIER + 2)]


def test_old_default_folders_are_pruned_but_never_a_running_jobs_or_the_users(cli):
    env, jobs = {"XDG_STATE_HOME": str(cli.folder / "state")}, cli.folder / "state/rankrun/jobs"
    cli.run("--log-dir=logs", *ECHO, "given", env=env).ok()
    running = cli.start("--no-python", "sh", "-c", "echo ready; sleep 600", env=env).wait_for("ready")
    for index in range(logs.KEPT_JOBS + 5):
        (jobs / f"29990101-000000-{index:06x}").mkdir()
    cli.run(*ECHO, "new", env=env).ok()
    assert len(os.listdir(jobs)) == logs.KEPT_JOBS + 1
    assert sorted(log.read_text() for log in jobs.glob("*/rank-0.log")) == ["new 0\n", "ready\n"]
    assert (cli.folder / "logs/rank-0.log").read_text() == "given 0\n"
    running.signal(signal.SIGTERM)
    running.wait()


def test_two_running_jobs_with_one_folder_keep_their_logs_apart(cli):
    script = "echo first; until [ -e go ]; do sleep 0.01; done; echo again"
    first = cli.start("--log-dir=logs", "--no-python", "sh", "-c", script).wait_for("first")
    cli.run("--log-dir=logs", *ECHO, "second").ok()
    (cli.folder / "go").touch()
    first.wait().ok()
    assert sorted(map(Path.read_text, cli.folder.glob("logs/**/*.log"))) == ["first\nagain\n", "second 0\n"]


def test_a_full_log_disk_costs_a_warning_and_not_the_job(cli):
    small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none logs && exec "$@"', "sh"]
    (cli.folder / "logs").mkdir()
    if cli.run("true", prefix=small_disk, command=[]).returncode:
        pytest.skip("mounting a small disk needs root")
    result = cli.run("-n", 2, "--log-dir=logs", "--no-python", "seq", 100_000, prefix=small_disk).ok()
    assert len(result.lines) == 200_000
    [warning] = result.stderr.splitlines()
    assert "No space left" in warning and str(cli.folder / "logs") in warning


def test_a_log_folder_that_vanishes_costs_a_warning_and_not_the_job(cli):
    result = cli.run("--log-dir=logs", "--no-python", "sh", "-c", "rm -r logs; echo on").ok()
    assert (result.stdout, len(result.stderr.splitlines())) == ("on\n", 1)


def test_more_ranks_than_the_soft_descriptor_limit(cli):
    prefix = ["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"]
    result = cli.run("-n", 100, "--log-dir=logs", *ECHO, "rank", prefix=prefix).ok()
    assert (len(result.lines), result.stderr) == (100, "")
    assert all((cli.folder / f"logs/rank-{rank}.log").read_text() == f"rank {rank}\n" for rank in range(100))
