"""`ps -a` and `report` for jobs that have ended."""

import json
import re
import shutil
import signal

from support.waiting import until

from rankrun._records import pruning

FINDING = {"kind": "straggler", "ranks": [1], "message": "rank 1 is slow", "where": "t.py:3", "step": None}


def listed(cli, *job):
    return json.loads(cli.run("ps", "-a", "--json", *job).ok().stdout)


def test_every_kind_of_ending_is_listed_newest_first_and_outlasts_its_folder(cli, state):
    assert cli.run("ps", "-a").ok().stdout == "There are no jobs.\n"
    failure = cli.run("--log-dir=logs", "-c", "raise ValueError('bad\\nbatch')").stderr
    report = cli.report()
    shutil.rmtree(cli.folder / "logs")
    cli.run("--log-dir=logs", "--no-python", "true").ok()
    killed = cli.start("--no-python", "sh", "-c", "echo up; exec sleep 600").wait_for("up")
    until(lambda: len(list(state.glob("history/*"))) == 3, "the job's entry")
    killed.signal(signal.SIGKILL)
    killed.wait()
    running = cli.start("--no-python", "sh", "-c", "echo up; exec sleep 601").wait_for("up")
    until(lambda: listed(cli)[0]["state"] == "running", "the job to be listed")

    jobs = listed(cli)
    assert [(job["state"], job.get("status"), job.get("cause")) for job in jobs] == [
        ("running", None, None),
        ("ended", None, "its rankrun was killed"),
        ("ended", "ok", None),
        ("ended", "failed", "rank 0: ValueError: bad"),
    ]
    assert [job["log_folder"] for job in jobs[2:]] == [str(cli.folder / "logs"), None]
    first = jobs[3]
    assert listed(cli, first["id"]) == [first] and first["seconds"] == report["job"]["seconds"]
    block, table = cli.run("ps", "-a").ok().stdout.split("\n\n")
    rows = [re.split("  +", line) for line in table.splitlines()]
    assert block.startswith(f"job {jobs[0]['id']} (running")
    assert rows[0] == ["JOB", "STARTED", "TIME", "OUTCOME", "FINDINGS", "COMMAND"]
    assert [[row[0], *row[3:]] for row in rows[1:]] == [
        [
            jobs[1]["id"],
            "no report, its rankrun was killed",
            "-",
            "rankrun --no-python sh -c 'echo up; exec sleep 600'",
        ],
        [jobs[2]["id"], "ok", "-", "rankrun --log-dir=logs --no-python true"],
        [first["id"], "failed, rank 0: ValueError: bad", "-", report["job"]["command"]],
    ]
    running.signal(signal.SIGTERM)
    running.wait()

    assert cli.run("report", first["id"]).ok().stdout == failure  # and not that of the folder's new job
    assert json.loads(cli.run("report", "--json", first["id"]).ok().stdout) == report
    assert "Was its rankrun killed?" in cli.run("report", jobs[1]["id"]).stderr
    assert "Was its rankrun killed?" in cli.run("logs", jobs[1]["id"]).ok().stderr


def test_a_report_is_read_by_its_path_with_its_findings(cli):
    failure = cli.run("--log-dir=logs", "-c", "exit(3)").stderr
    assert cli.run("report", "logs").ok().stdout == failure
    later = cli.report() | {"findings": [FINDING | {"added_later": 1}]}
    cli.write(json.dumps(later), "copied/report.json")
    for path in ("copied", "copied/report.json"):
        assert cli.run("report", path).ok().stdout == f"rankrun: rank 1 is slow\n{failure}"
    cli.write(json.dumps(later | {"status": "ok"}), "good.json")
    success = f"rankrun: job {later['job']['id']} succeeded.\nrankrun: rank 1 is slow\n"
    assert cli.run("report", "good.json").ok().stdout == success
    for path, status, words in [
        (cli.write('{"status": "ok"}', "other.json"), 2, "other.json is not a report of rankrun's"),
        (".", 1, "has no report.json"),
        ("no/such", 1, "no/such: No such file"),
    ]:
        result = cli.run("report", path)
        assert result.returncode == status and words in result.stderr, result


def test_an_entry_goes_with_its_job(cli, state):
    for number in range(pruning.KEPT_JOBS + 1):
        name = f"20200101-{number:06}-00{number:04x}"
        cli.write("{}", f"state/rankrun/jobs/{name}/report.json")
        cli.write("", f"state/rankrun/history/{name}")
    cli.run("--no-python", "true").ok()
    jobs, entries = ({path.name for path in (state / part).iterdir()} for part in ("jobs", "history"))
    assert entries == jobs and len(jobs) == len(listed(cli)) == pruning.KEPT_JOBS
