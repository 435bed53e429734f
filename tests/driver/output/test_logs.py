"""A job's folder: the ranks' logs, report.json, and what becomes of earlier jobs'."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from rankrun._driver.output import rotation

ECHO = ["--no-python", "sh", "-c", 'echo "$0 $RANK"']


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def test_each_rank_has_a_log_of_both_streams_without_labels(cli):
    script = "echo out $RANK; echo err $RANK >&2"
    cli.run("-n", 2, "--label", "--log-dir", "new/logs", "--no-python", "sh", "-c", script).ok()
    folder = cli.folder / "new/logs"
    assert visible(folder) == ["rank-0.log", "rank-1.log", "report.json"]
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
    assert report.pop("start").keys() == {"preloaded", "why"}
    assert report.pop("job")["command"] == "rankrun -n 2 --log-dir=logs --no-python sh -c 'echo $RANK $$'"
    assert report == {
        "format": 1,
        "exit_code": 0,
        "status": "ok",
        "causes": [],
        "ranks": ranks,
        "attempts": [],
        "findings": [],
        "text": "",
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
    for job in range(1, rotation.KEPT_EARLIER + 2):
        cli.run("--log-dir=logs", *ECHO, f"job {job}").ok()
    folder = cli.folder / "logs"
    assert visible(folder) == ["earlier", "rank-0.log", "rank-notes.log", "report.json"]
    found = [log.read_text() for log in [*sorted(folder.glob("earlier/*/rank-*.log")), folder / "rank-0.log"]]
    assert found == [f"job {job} 0\n" for job in range(1, rotation.KEPT_EARLIER + 2)]


def small_disk(cli, size):
    """A prefix under which the folder `logs` is a disk of this size."""
    prefix = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none logs && exec "$@"', "sh"]
    (cli.folder / "logs").mkdir()
    if cli.run("true", prefix=prefix, command=[]).returncode:
        pytest.skip("mounting a small disk needs root")
    return prefix


@pytest.mark.root
def test_a_full_log_disk_costs_a_warning_and_not_the_job(cli):
    result = cli.run(
        "-n", 2, "--log-dir=logs", "--no-python", "seq", 100_000, prefix=small_disk(cli, "64k")
    ).ok()
    assert len(result.lines) == 200_000
    [warning] = result.stderr.splitlines()
    assert "No space left" in warning and str(cli.folder / "logs") in warning


@pytest.mark.root
@pytest.mark.parametrize("flag", ["--redirects=1", "--tee=1"])
def test_but_the_job_fails_if_files_that_were_asked_for_are_cut_short(cli, flag):
    result = cli.run(flag, "--log-dir=logs", "--no-python", "seq", 100_000, prefix=small_disk(cli, "64k"))
    assert result.returncode == 1 and re.search("Root cause: .* could not write .*No space", result.stderr)


@pytest.mark.root
@pytest.mark.parametrize("ranks", [1, 16])
def test_default_logs_leave_room_for_a_checkpoint(cli, ranks):
    script = f"seq {4_000_000 // ranks}; head -c {(8 << 20) // ranks} /dev/zero > logs/checkpoint-$RANK"
    options = {"env": {"XDG_STATE_HOME": str(cli.folder / "logs")}, "stdout": subprocess.DEVNULL}
    result = cli.run("-n", ranks, "--no-python", "sh", "-c", script, prefix=small_disk(cli, "20m"), **options)
    assert result.ok().stderr == ""


LONG = 3_000_000  # lines, of 23 MB together
LEFT_OUT = re.compile(r"\n\[rankrun: (\d+) bytes .* left out .*\]\n")


def assert_true_parts(text, whole):
    """Each part is where the counts of the bytes left out say that it is."""
    first, *rest = LEFT_OUT.split(text)
    assert whole.startswith(first) and len(first) > 1 << 20
    position = len(first)
    for count, part in zip(rest[::2], rest[1::2], strict=True):
        position += int(count)
        assert whole.startswith(part, position)
        position += len(part)
    assert position == len(whole)


def test_a_default_log_keeps_the_start_and_the_end_and_can_be_followed(cli):
    env = {"XDG_STATE_HOME": str(cli.folder / "state")}
    script = f"echo up; until [ -e go ]; do sleep 0.01; done; seq {LONG}; seq {LONG}"
    job = cli.start("--no-python", "sh", "-c", script, env=env).wait_for("up")
    follower = cli.start("logs", "-f", env=env).wait_for("up")
    (cli.folder / "go").touch()
    whole = job.wait().ok().stdout
    [log] = [log.read_text() for log in cli.folder.glob("state/rankrun/jobs/*/rank-0.log")]
    assert len(log) <= 16 << 20 and log.endswith(whole[-(1 << 20) :])
    for text in (log, follower.wait().ok().stdout, cli.run("logs", env=env).ok().stdout):
        assert_true_parts(text, whole)


def test_so_does_that_of_a_submitted_job(cli):
    folder = cli.folder / "state/rankrun/submitted/job"
    env = {"XDG_STATE_HOME": str(cli.folder / "state"), "SLURM_JOB_ID": "77"}
    result = cli.run("--via=local", "--log-dir", folder, "--no-python", "seq", LONG, env=env).ok()
    assert_true_parts(log := (folder / "rank-0.log").read_text(), result.stdout)
    assert len(log) <= 16 << 20


@pytest.mark.parametrize(
    ("words", "console"),
    [
        (["--log-dir=state/logs"], os.devnull),
        (["--redirects=1"], os.devnull),
        (["--local-ranks-filter=1"], os.devnull),
        ([], "/dev/full"),
    ],
)
def test_a_log_that_may_be_the_only_copy_is_never_cut(cli, words, console):
    with open(console, "wb") as out:
        cli.run(*words, "--no-python", "seq", LONG, env={"XDG_STATE_HOME": f"{cli.folder}/state"}, stdout=out)
    [log] = {log.resolve() for log in cli.folder.glob("state/**/rank-0.log")}
    assert log.stat().st_size == 22_888_896


def test_a_log_folder_that_vanishes_costs_a_warning_and_not_the_job(cli):
    result = cli.run("--log-dir=logs", "--no-python", "sh", "-c", "rm -r logs; echo on").ok()
    assert (result.stdout, len(result.stderr.splitlines())) == ("on\n", 1)


def test_more_ranks_than_the_soft_descriptor_limit(cli):
    prefix = ["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"]
    result = cli.run("-n", 100, "--log-dir=logs", *ECHO, "rank", prefix=prefix).ok()
    assert (len(result.lines), result.stderr) == (100, "")
    assert all((cli.folder / f"logs/rank-{rank}.log").read_text() == f"rank {rank}\n" for rank in range(100))
