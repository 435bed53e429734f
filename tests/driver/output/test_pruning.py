"""Which jobs' folders are deleted from rankrun's own state folder."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from rankrun._cli.submit.folder import list_submitted
from rankrun._records import pruning, registry

WAITS = ["--no-python", "sh", "-c", "echo ready; sleep 600"]

pytestmark = pytest.mark.usefixtures("state")


def finished(folder, status="ok"):
    folder.mkdir(parents=True)
    (folder / "report.json").write_text(f'{{"status": "{status}"}}')
    return folder


def crowd(folder):
    """Makes enough later jobs, each of another process, to push out all that are there."""
    taken = {name[-4:] for name in os.listdir(folder)}
    endings = [ending for index in range(200) if (ending := f"{index:04x}") not in taken]
    return [finished(folder / f"29990101-000000-00{ending}") for ending in endings[: pruning.KEPT_JOBS + 5]]


def test_old_folders_are_pruned_but_never_a_running_jobs_or_the_users(cli, state, elsewhere):
    jobs = state / "jobs"
    cli.run("--log-dir=logs", "--no-python", "echo", "given").ok()
    cli.run("--no-python", "echo", "over").ok()
    killed = cli.start(*WAITS).wait_for("ready")
    killed.signal(signal.SIGKILL)
    killed.wait()
    over = list(jobs.iterdir())
    running = [
        cli.start(*WAITS).wait_for("ready"),
        cli.start("--log-dir=other", *WAITS).wait_for("ready"),
        cli.start(*WAITS, env=elsewhere).wait_for("ready"),
    ]
    left_running = finished(jobs / "20200101-000000-00ffff")
    registry.register("left", "leftovers", "upload", pid=os.getpid(), log_folder=str(left_running))
    spared = set(jobs.iterdir()).difference(over)
    later = crowd(jobs)
    pruning.prune_jobs(str(jobs))
    assert set(jobs.iterdir()) == {*spared, *later[5:]}
    assert (cli.folder / "logs/rank-0.log").read_text() == "given\n"
    for job in running:
        job.signal(signal.SIGTERM)
        job.wait()


@pytest.mark.slow
def test_a_loop_of_calls_pushes_out_only_its_own_successful_calls(cli, state):
    failed = Path(re.search("Logs: (.*)", cli.run("-c", "1/0").stderr)[1])
    code = """
import contextlib, rankrun
with rankrun.Launcher(1, backend=None) as launcher:
    with contextlib.suppress(rankrun.JobFailed):
        launcher.run(int, "the failed call")
    for number in range(110):
        launcher.run(print, number)
"""
    cli.python("-c", code).ok()
    texts = [log.read_text() for log in state.glob("jobs/*/rank-0.log")]
    assert failed.exists() and any("the failed call" in text for text in texts)
    assert "109\n" in texts and "0\n" not in texts and len(texts) <= 101


@pytest.mark.parametrize("answer", ["echo 2 2; echo 9 3", "exit 1"])
def test_a_submitted_jobs_folder_goes_only_when_slurm_is_done_with_it(cli, state, monkeypatch, answer):
    squeue = cli.folder / cli.write(f'#!/bin/sh\n[ "$SQUEUE_STATES" ] || {{ {answer}; }}\n', "bin/squeue")
    squeue.chmod(0o755)  # a stand-in
    monkeypatch.setenv("PATH", str(squeue.parent), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    names = ["done", "requeued", "array", "requeued on another cluster", "never ran", "cancelled long ago"]
    folders = {name: state / f"submitted/20200101-000000-00000{n}" for n, name in enumerate(names)}
    finished(folders["done"])
    finished(folders["requeued"], "failed")
    finished(folders["array"] / "task-0")
    finished(folders["requeued on another cluster"], "interrupted")
    for name in names[-2:]:
        folders[name].mkdir()
    os.utime(folders["cancelled long ago"], (0, time.time() - 365 * 86400))
    for number, folder in enumerate(folders.values(), 1):
        list_submitted(str(number), str(folder))
    list_submitted("1000", str(crowd(state / "submitted")[-1]))
    gone = [name for name, folder in folders.items() if not folder.exists()]
    assert gone == ([] if answer == "exit 1" else ["done", "cancelled long ago"])
