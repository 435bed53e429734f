"""ps, stacks, logs, report and stop for submitted jobs, from a login node whose ssh is of no use."""

import json
import os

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
    for command in ("stacks", "report"):
        result = run(command, job).wait()
        assert result.returncode == 1 and "in Slurm is pending" in result.stderr, result
    slurm(lab, "scontrol", "release", job)
    follower.wait_for("up", 2)
    [listed] = json.loads(run("ps", "--json").wait().ok().stdout)
    assert (listed["id"], listed["state"]) == (job, "running")
    assert [rank["host"] for rank in listed["ranks"]] == ["node1", "node2"]
    assert run("stacks", job, "--rank", 1).wait().ok().stdout.startswith("Rank 1 is at script.py:3")
    (cli.folder / "go").touch()
    assert "[rank 0] ValueError: bad batch" in follower.wait().ok().stdout
    assert "Root cause: rank 0 on node1 raised ValueError" in follower.stderr
    assert run("report", job).wait().ok().stdout == follower.stderr
    assert f"slurm {job} (ended, failed, exit status 1)" in run("ps", job).wait().ok().stdout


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
    assert json.loads(run("report", "--json", job).wait().ok().stdout).keys() == {f"{job}_1", f"{job}_2"}
