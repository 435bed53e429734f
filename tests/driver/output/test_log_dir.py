"""In --log-dir, rankrun touches only what it wrote."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.waiting import until

from rankrun._driver.output.rotation import KEPT_EARLIER
from rankrun._records.ledger import ledgers_in, report_of

SH = ["--log-dir=logs", "--no-python", "sh", "-c"]
SECOND_TRY = 'echo "try $TORCHELASTIC_RESTART_COUNT"; [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
WAITS = "echo first; until [ -e go ]; do sleep 0.01; done; echo again"

pytestmark = pytest.mark.usefixtures("state")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def own_report(cli, job=None):
    return json.loads(Path(report_of(str(cli.folder / "logs"), job)).read_text(encoding="utf-8"))


def rotate_out(cli, jobs=KEPT_EARLIER + 1):
    code = f"""
import rankrun
with rankrun.Launcher(1, backend=None, log_dir="logs") as launcher:
    for _ in range({jobs}): launcher.run(print, "later")
"""
    cli.python("-c", code).ok()


def test_the_users_files_stay_whatever_their_names(cli):
    names = ["report.json", "report.rankrun.json", "rank-0.log", "rank-7.log", "attempt-0/model.pt"]
    for name in [
        *names,
        "attempt-1/rank-0.log",
        "earlier/notes",
        "earlier/20200101-000000-abcdef/rank-0.log",
    ]:
        cli.write(f"my {name}", f"logs/{name}")
    folder = cli.folder / "logs"
    before = contents(folder)
    result = cli.run("--max-restarts=1", *SH, SECOND_TRY).ok()
    report = own_report(cli)
    logs = [one["ranks"][0]["log"] for one in (*report["attempts"], report)]
    assert logs == [f"{folder}/attempt-0.rankrun/rank-0.log", f"{folder}/rank-0.rankrun.log"]
    assert [Path(log).read_text() for log in logs] == ["try 0\n", "try 1\n"]
    assert all(path in result.stderr for path in [*logs, f"{folder}/report.rankrun-2.json"])
    assert cli.run("logs").ok().stdout == "try 1\n"
    rotate_out(cli)
    after = contents(folder)
    assert before.items() <= after.items() and "try 1\n" not in after.values()


@pytest.mark.parametrize("target", ["file", "folder", "nothing"])
def test_links_with_rankruns_names_are_neither_followed_nor_replaced(cli, target):
    cli.write("mine", "kept/file")
    (cli.folder / "kept/folder").mkdir()
    (cli.folder / "logs").mkdir()
    links = [cli.folder / "logs" / name for name in ("report.json", "rank-0.log", "attempt-0", "earlier")]
    for link in links:
        link.symlink_to(cli.folder / "kept" / target)
    for _ in range(2):
        cli.run("--max-restarts=1", *SH, SECOND_TRY).ok()
    assert all(map(Path.is_symlink, links)) and contents(cli.folder / "kept") == {"file": "mine"}
    assert os.listdir(cli.folder / "kept/folder") == []


@pytest.mark.parametrize(
    "write",
    ["echo mine > logs/rank-0.log", "echo mine >> logs/rank-0.log", "echo mine > x; mv x logs/rank-0.log"],
)
@pytest.mark.parametrize("printed", ["", "after\n"])
def test_what_a_rank_writes_under_rankruns_names_is_its_own(cli, write, printed):
    cli.run(*SH, f"echo mine > logs/report.json; {write}; printf '{printed}'").ok()
    assert Path(own_report(cli)["ranks"][0]["log"]).read_text() == cli.run("logs").ok().stdout == printed
    cli.run(*SH, "echo next").ok()
    assert {"rank-0.log": "mine\n", "report.json": "mine\n"}.items() <= contents(cli.folder / "logs").items()


def test_edited_files_and_those_put_in_rankruns_folders_stay(cli):
    folder = cli.folder / "logs"
    for _ in range(2):
        cli.run("-n", 2, "--max-restarts=1", *SH, SECOND_TRY).ok()
    [earlier] = folder.glob("earlier/*")
    mine = {
        folder / "rank-1.log": "TRY 1\n",
        earlier / "rank-0.log": "try 1\na note\n",
        folder / "report.json": (folder / "report.json").read_text() + "a note\n",
        folder / "attempt-0/model.pt": "weights",
        earlier / "rank-1.log": "a longer text than before",
        earlier / "attempt-0/notes": "notes",
    }
    for path, text in mine.items():
        path.write_text(text)
    rotate_out(cli)
    assert {path: path.read_text() for path in mine} == mine
    assert not {"try 0\n", "try 1\n"} & {*contents(folder).values()}


@pytest.mark.slow
def test_what_a_job_left_running_adds_to_rankruns_own_log_in_order(cli):
    cli.write("mine", "logs/rank-0.log")
    child = "i=0; until [ -e go ]; do echo $((i += 1)); done; echo end"
    assert "left running" in cli.run(*SH, f"({child}) &", stdout=subprocess.DEVNULL).ok().stderr
    (cli.folder / "go").touch()
    log = Path(own_report(cli)["ranks"][0]["log"])
    until(lambda: log.read_text().endswith("end\n"), "the last line")
    numbers = log.read_text().split()[:-1]
    assert numbers == [str(number + 1) for number in range(len(numbers))]
    cli.run(*SH, "echo next").ok()
    assert (log.read_text(), (cli.folder / "logs/rank-0.log").read_text()) == ("next\n", "mine")


def test_a_rank_may_empty_the_folder(cli):
    script = "rm -r logs; mkdir logs; echo fresh"
    assert cli.run(*SH, script).ok().stderr == cli.run(*SH, "echo next").ok().stderr == ""
    assert [log.read_text() for log in cli.folder.glob("logs/earlier/*/rank-0.log")] == ["fresh\n"]


@pytest.mark.parametrize("other_client", [False, True])
def test_two_running_jobs_with_one_folder_keep_their_logs_apart(cli, elsewhere, other_client):
    first = cli.start(*SH, WAITS).wait_for("first")
    second = cli.run(*SH, "exit 3", env={"SLURM_JOB_ID": "77", **(elsewhere if other_client else {})})
    (cli.folder / "go").touch()
    first.wait().ok()
    assert (cli.folder / "logs/rank-0.log").read_text() == "first\nagain\n" and cli.report()["status"] == "ok"
    report = own_report(cli, "77")
    assert report["exit_code"] == 3 and os.path.dirname(report["ranks"][0]["log"]) in second.stderr


@pytest.mark.parametrize("requeued", [False, True])
def test_a_killed_job_does_not_keep_the_folder(cli, elsewhere, requeued):
    job = cli.start(*SH, WAITS, env={"SLURM_JOB_ID": "77", **elsewhere} if requeued else {}).wait_for("first")
    cli.run("logs").ok()
    job.signal(signal.SIGKILL)
    job.wait()
    assert cli.run(*SH, "echo next", env={"SLURM_JOB_ID": "77", "SLURM_RESTART_COUNT": "1"}).ok().stderr == ""
    assert (cli.folder / "logs/rank-0.log").read_text() == "next\n"


@pytest.mark.slow
@pytest.mark.parametrize("printed", ["", "first"])
def test_what_another_added_to_a_killed_jobs_log_is_never_deleted(cli, printed):
    log = cli.folder / "logs/rank-0.log"
    job = cli.start(*SH, f"printf '{printed}'; touch up; sleep 600")
    until(lambda: (cli.folder / "up").exists() and log.exists() and log.read_text() == printed)
    until(lambda: [item.size for item in ledgers_in(str(log.parent))[0].items()] == [len(printed)])
    job.signal(signal.SIGKILL)
    job.wait()
    log.write_text(f"{printed} and my notes")
    rotate_out(cli)
    kept = [name for name, text in contents(log.parent).items() if "my notes" in text]
    assert len(kept) == 1 and (printed or kept == ["rank-0.log"])
