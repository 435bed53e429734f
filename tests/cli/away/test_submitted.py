"""ps, top, stacks, logs, report and stop for submitted jobs, from a login node whose ssh is of no use."""

import json
import os
import re
import shutil
import subprocess

import pytest
from cluster.slurm import slurm, state, submitted
from support.waiting import until

SCRIPT = """
    import os, time
    print("up", os.environ["RANK"], flush=True)
    while not os.path.exists("go") or os.environ["RANK"] != "0": time.sleep(0.02)
    raise ValueError("bad batch")
"""


@pytest.fixture
def run(login, cli):
    cli.write("#!/bin/sh\necho 'no ssh to the nodes' >&2; exit 255\n", "bin/ssh")
    (cli.folder / "bin/ssh").chmod(0o755)
    return lambda *words: login(*words, PATH=f"{cli.folder}/bin:{os.environ['PATH']}")


def test_a_job_is_followed_from_the_queue_to_its_report(run, lab, cli):
    job = submitted(run("submit", "--nodes", 2, "--sbatch=--hold", cli.write(SCRIPT)))
    follower = run("logs", "-f", job)
    for command in ("top", "stacks", "report"):
        result = run(command, job).wait()
        assert result.returncode == 1 and "in Slurm is pending" in result.stderr, result
    slurm(lab, "scontrol", "release", job)
    follower.wait_for("up", 2)
    [listed] = json.loads(run("ps", "--json").wait().ok().stdout)
    assert (listed["id"], listed["state"]) == (job, "running")
    assert [rank["host"] for rank in listed["ranks"]] == ["node1", "node2"]
    assert run("stacks", job, "--rank", 1).wait().ok().stdout.startswith("Rank 1 is at script.py:3")
    table = run("top").wait().ok().stdout
    assert table.startswith(f"job {job} (2 ranks") and "   1  node2" in table
    until(lambda: "rankrun-look" not in slurm(lab, "squeue", "--steps"), "top's step to end")
    feed = run("top", "--feed").wait_for("node2")
    (cli.folder / "go").touch()
    assert feed.wait().ok().stderr == ""
    assert "[rank 0] ValueError: bad batch" in follower.wait().ok().stdout
    assert "Root cause: rank 0 on node1 raised ValueError" in follower.stderr
    assert run("report", job).wait().ok().stdout == follower.stderr
    assert re.match(rf"slurm {job} \(ended, .* s, failed, exit status 1\)", run("ps", job).wait().ok().stdout)


def test_the_tasks_of_an_array_are_told_apart(run, lab, cli):
    job = submitted(run("submit", "--array=1-2", "--log-dir=logs", cli.write(SCRIPT)))
    logs = [cli.folder / f"logs/task-{task}/rank-0.log" for task in (1, 2)]
    until(lambda: all(log.exists() and log.read_text() for log in logs), "both tasks to run")
    [listed] = json.loads(run("ps", "--json", job).wait().ok().stdout)
    assert listed["tasks"] == [{"id": f"{job}_{task}", "state": "running"} for task in (1, 2)]
    assert "Rank 0 is at script.py:3" in run("stacks", f"{job}_2").wait().ok().stdout
    run("stop", f"{job}_2").wait().ok()
    assert [state(lab, f"{job}_{task}") for task in (1, 2)] == ["RUNNING", "CANCELLED"]
    result = run("report", job).wait()
    assert result.returncode == 1 and f"job {job}_1 has not ended" in result.stderr, result
    assert "task 2" in result.stdout and "interrupted by SIGTERM" in result.stdout
    run("stop", job).wait().ok()
    assert f"such as {job}_1" in run("report", job, "--html=page").wait().stderr
    assert "The job was interrupted" in run("report", f"{job}_2", "--html=-").wait().ok().stdout
    assert json.loads(run("report", "--json", job).wait().ok().stdout).keys() == {f"{job}_1", f"{job}_2"}


def test_an_array_is_listed_once_with_its_tasks_and_has_the_commit_of_its_submission(run, lab, cli):
    def git(*words):
        argv = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.run(argv, cwd=cli.folder, check=True, capture_output=True, timeout=60).stdout

    script = cli.write("import os; exit(int(os.environ['SLURM_ARRAY_TASK_ID']))")
    git("init"), git("add", script), git("commit", "-m", "first")
    commit = git("rev-parse", "HEAD").decode().strip()
    words = ["submit", "--array=0-1", "--log-dir=logs", "--sbatch=--hold", "--env=A=s3cret", script]
    job = submitted(run(*words))
    git("commit", "--allow-empty", "-m", "second")
    slurm(lab, "scontrol", "release", job)
    until(lambda: not slurm(lab, "squeue", "-h", "-j", job).strip(), "both tasks to end")
    found, typed = cli.report("logs/task-1")["job"], " ".join(["rankrun", *words]).replace("=s3cret", "")
    assert (found["commit"], found["dirty"], found["command"]) == (commit, False, typed)
    for _ in range(2):
        [listed] = json.loads(run("ps", "-a", "--json").wait().ok().stdout)
        assert (listed["id"], listed["command"], listed["cause"]) == (job, typed, "1 of 2 tasks")
        outcomes = [(task["id"], task["status"]) for task in listed["tasks"]]
        assert outcomes == [(f"{job}_0", "ok"), (f"{job}_1", "failed")]
        shutil.rmtree(cli.folder / "logs", ignore_errors=True)
    assert re.search(rf"\n  {job}_1 .* failed, rank 0: ", run("ps", "-a").wait().ok().stdout)
    assert "Root cause: rank 0" in run("report", f"{job}_1").wait().ok().stdout


def test_a_job_whose_nodes_do_not_see_its_folder_says_so(run, lab):
    folder = "/dev/shm/unshared"
    try:
        job = submitted(run("submit", f"--log-dir={folder}", "--no-python", "true"))
        until(lambda: state(lab, job) == "FAILED", "the job to fail")
        for command in ("report", "logs"):
            result = run(command, job).wait()
            assert result.returncode == 1 and f"no output in {folder}. If its nodes" in result.stderr, result
        assert "no report, it left no output" in run("ps", "-a").wait().ok().stdout
    finally:
        shutil.rmtree(lab.path("login", folder), ignore_errors=True)
