"""What an earlier rankrun stored must always open.

logs_of_7779bf4/ is the --log-dir of a failed job with one restart, exactly as commit 7779bf4 wrote it. That
version kept no ledger. Never edit the folder: when the format changes, add another beside it.
"""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

from rankrun._model.report import report_from

STORED = Path(__file__).with_name("logs_of_7779bf4")
WRITTEN_AT, JOB = "/srv/project/logs", "20261229-161747-13293a"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(cli, state):
    """A copy, with the link by which that version found a job's folder."""
    copy = shutil.copytree(STORED, cli.folder / "logs", copy_function=shutil.copy)
    (state / "jobs").mkdir(parents=True)
    (state / "jobs" / JOB).symlink_to(copy)
    return copy


def assert_logs_are_shown(cli):
    stored = [(rank, (STORED / f"rank-{rank}.log").read_text()) for rank in (0, 1)]
    lines = sorted(f"[rank {rank}] {line}" for rank, text in stored for line in text.splitlines())
    assert "[rank 1] ValueError: bad batch 1" in lines
    assert cli.run("logs", JOB).ok().lines == lines


def test_the_report_is_read_with_all_its_fields():
    stored = json.loads((STORED / "report.json").read_text())
    report = report_from(stored)
    assert (report.format, report.status, report.exit_code) == (1, "failed", 1)
    causes = [cause for attempt in (*report.attempts, report) for cause in attempt.causes]
    assert [(cause.kind, cause.ranks, cause.message) for cause in causes] == [
        ("exception", [1], "ValueError: bad batch 0"),
        ("exception", [1], "ValueError: bad batch 1"),
    ]
    for entry, read in zip(stored["ranks"] + stored["causes"], report.ranks + report.causes, strict=True):
        assert entry.items() <= dataclasses.asdict(read).items()


def test_the_logs_are_shown_wherever_the_folder_now_lies(cli, folder):
    assert_logs_are_shown(cli)


@pytest.mark.parametrize("edited", [False, True])
def test_a_new_job_sets_the_folder_aside_whole_but_only_if_it_is_untouched(cli, folder, edited):
    # Without a ledger, rankrun knows its own logs by their paths in the report, and by being older than it.
    report = folder / "report.json"
    report.write_text(report.read_text().replace(WRITTEN_AT, str(folder)))
    if edited:
        os.utime(folder / "rank-1.log", ns=(0, report.stat().st_mtime_ns + 1))
    before = contents(folder)
    for _ in range(2):
        assert_logs_are_shown(cli)
        cli.run("--log-dir=logs", "--no-python", "echo", "new").ok()
    if edited:
        assert before.items() <= contents(folder).items()
    else:
        assert contents(min(folder.glob("earlier/*"))) == before
        assert (folder / "rank-0.log").read_text() == "new\n"
        assert not (folder / "rank-1.log").exists() and not (folder / "attempt-0").exists()


def test_the_report_is_printed_though_it_has_no_text(cli, folder):
    shown = cli.run("report", JOB).ok().stdout
    assert "ended as failed, with exit status 1" in shown and "ValueError: bad batch 1" in shown
    assert json.loads(cli.run("report", "--json").ok().stdout) == cli.report()


def test_it_is_listed_read_by_its_path_and_not_merged(cli, folder):
    [listed] = json.loads(cli.run("ps", "-a", "--json").ok().stdout)
    assert (listed["id"], listed["status"], listed["seconds"]) == (JOB, "failed", 1.2)
    assert "failed, rank 1: ValueError: bad batch 1" in cli.run("ps", "-a").ok().stdout
    assert "ValueError: bad batch 1" in cli.run("report", STORED).ok().stdout
    merged = cli.run("logs", "--merge").ok()
    assert merged.stdout == cli.run("logs").ok().stdout
    assert "no record of when its lines came" in merged.stderr and "Cause, rank 1" in merged.stderr


def test_a_later_jobs_report_is_not_taken_for_its_own(cli, folder):
    shutil.rmtree(folder)
    cli.run("--log-dir=logs", "--no-python", "true").ok()
    result = cli.run("report", JOB)
    assert result.returncode == 1 and "Was that folder deleted, or used again?" in result.stderr
