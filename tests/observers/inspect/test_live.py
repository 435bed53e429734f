"""ps, stacks, logs and stop, from another process."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys

import psutil
import pytest
from support.waiting import alive, until

from rankrun._records import registry

PY_SPY = shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
SCRIPT = """
    import ctypes, os, sys, time
    rank = os.environ["RANK"]; os.symlink(rank, f"rank-of-{os.getpid()}-on-{os.uname().nodename}")
    def idle():
        while not os.path.exists("go"): time.sleep(0.05)
    print("up", rank, flush=True)
    if f"odd{rank}" in sys.argv:
        idle()
    if f"gil{rank}" in sys.argv:
        ctypes.PyDLL(None).sleep(600)
    idle()
    print("bye", rank, end="")
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """So deep that a socket's address could not hold it."""
    folder = tmp_path / ("state" * 20)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "rankrun"


def start(cli, ranks, *args, options=(), **keywords):
    return cli.start("-n", ranks, *options, cli.write(SCRIPT), *args, **keywords).wait_for("up", ranks)


def finish(cli, job):
    (cli.folder / "go").touch()
    return job.wait().ok()


def jobs(cli, **keywords):
    return json.loads(cli.run("ps", "--json", **keywords).ok().stdout)


def test_ps_lists_every_rank(cli):
    job = start(cli, 3, "extra")
    [listed] = jobs(cli)
    assert (listed["pid"], listed["command"], listed["state"]) == (job.pid, "script.py extra", "running")
    assert [rank["rank"] for rank in listed["ranks"]] == [0, 1, 2]
    for rank in listed["ranks"]:
        assert os.readlink(cli.folder / f"rank-of-{rank['pid']}-on-{rank['host']}") == str(rank["rank"])
        assert rank["state"] in ("running", "sleeping") and rank["host"] == os.uname().nodename
        assert rank["cpu_percent"] >= 0 and rank["memory_bytes"] > 1 << 20
    table = cli.run("ps").ok().stdout
    assert listed["id"] in table and str(listed["ranks"][2]["pid"]) in table and " MB" in table
    assert finish(cli, job).stderr == ""
    assert jobs(cli) == [] and cli.run("ps").ok().stdout == "No jobs are running.\n"


def test_stacks_are_merged_with_the_minority_first(cli):
    job = start(cli, 8, "odd5")
    odd, usual = cli.run("stacks").ok().stdout.split("\n\n")
    assert odd.startswith("Rank 5 is at script.py:4 in idle") and "line 7, in <module>\n    idle()" in odd
    assert usual.startswith("Ranks 0-4,6-7 are at script.py:4 in idle") and "line 10" in usual
    assert "rankrun/_" not in usual
    assert cli.run("stacks", "--rank", 6).ok().stdout.startswith("Rank 6 is")
    assert finish(cli, job).stderr == ""


def test_looking_leaves_stopped_and_busy_ranks_as_they_are(cli):
    job = start(cli, 3, "gil1")
    stopped = psutil.Process(jobs(cli)[0]["ranks"][2]["pid"])
    stopped.suspend()
    shown = cli.run("stacks").ok().stdout
    assert "Rank 0 is at script.py:4" in shown
    assert "Rank 1 is holding the GIL at script.py:9" in shown
    assert "Rank 2 is stopped by a signal at script.py:4" in shown
    assert jobs(cli)[0]["ranks"][2]["state"] == stopped.status() == "stopped"
    assert job.stderr == ""
    cli.run("stop").ok()


@pytest.mark.skipif(not PY_SPY, reason="needs the py-spy extra")
def test_py_spy_adds_the_stack_under_the_gil_and_native_frames(cli):
    start(cli, 2, "gil1")
    assert "Rank 1 is holding the GIL at script.py:9" in cli.run("stacks").ok().stdout
    assert "libc.so" in cli.run("stacks", "--native", "--rank", 1).ok().stdout
    cli.run("stop").ok()


@pytest.mark.skipif(bool(PY_SPY), reason="py-spy is installed")
def test_native_frames_without_py_spy_name_the_cure(cli):
    job = start(cli, 1)
    result = cli.run("stacks", "--native")
    assert (
        result.returncode == 1 and "pip install py-spy" in result.stderr and "Rank 0 is at" in result.stdout
    )
    finish(cli, job)


def test_stop_returns_when_the_ranks_are_gone(cli):
    job = start(cli, 2)
    pids = [rank["pid"] for rank in jobs(cli)[0]["ranks"]]
    assert "Stopped job" in cli.run("stop").ok().stdout
    assert not any(map(alive, pids))
    assert job.wait().returncode == 128 + signal.SIGTERM


def test_stop_can_skip_the_grace(cli):
    code = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up', flush=True); time.sleep(600)"
    job = cli.start("--grace", 600, "-c", code).wait_for("up")
    cli.run("stop", "--force").ok()
    assert job.wait().returncode > 128


def test_with_two_jobs_one_must_be_named(cli):
    first, second = start(cli, 1, "first"), start(cli, 2, "second")
    ids = until(lambda: len(listed := jobs(cli)) == 2 and [job["id"] for job in listed])
    for command in ("stacks", "logs", "stop"):
        for words in ([command], [command, "nonesuch"]):
            result = cli.run(*words)
            assert result.returncode == 2 and all(id in result.stderr for id in ids), result
    for command in ("stacks", "logs"):
        result = cli.run(command, second.pid, "--rank", 7)
        assert result.returncode == 2 and "no rank 7. It has ranks 0-1." in result.stderr
    cli.run("stop", ids[0][-6:]).ok()
    assert first.wait().returncode == 143
    finish(cli, second)


@pytest.mark.parametrize("command", ["stacks", "logs", "stop"])
def test_with_no_job_there_is_one_clear_line(cli, command):
    result = cli.run(command)
    assert result.returncode == 2 and result.stderr.startswith("rankrun: no job"), result


def test_logs_are_followed_to_the_end_and_kept_afterwards(cli):
    job = start(cli, 2)
    follower = cli.start("logs", "-f").wait_for("up", 2)
    finish(cli, job)
    everything = ["[rank 0] bye 0", "[rank 0] up 0", "[rank 1] bye 1", "[rank 1] up 1"]
    assert follower.wait().ok().lines == cli.run("logs", "-f").ok().lines == everything
    assert cli.run("logs", "--rank", 1).ok().stdout == "up 1\nbye 1"


def test_logs_are_followed_across_a_restart(cli):
    script = cli.write(
        """
        import os, sys, time
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("begin", attempt, flush=True)
        while not os.path.exists("go"): time.sleep(0.02)
        print("end", attempt, flush=True)
        os._exit(attempt == "0")
        """
    )
    job = cli.start("--max-restarts", 1, script).wait_for("begin")
    follower = cli.start("logs", "-f").wait_for("begin")
    finish(cli, job)
    assert follower.wait().ok().stdout == "begin 0\nend 0\nbegin 1\nend 1\n"


def test_an_earlier_job_is_found_in_a_log_dir_that_was_used_again(cli, state):
    for word in ("first", "second", "third"):
        cli.run("--log-dir", "logs", "--no-python", "echo", word).ok()
    ids = sorted(os.listdir(state / "jobs"))
    assert [cli.run("logs", id).ok().stdout for id in ids] == ["first\n", "second\n", "third\n"]


def test_only_the_owner_can_reach_a_job(cli, state):
    (state / "live").mkdir(parents=True, mode=0o777)
    job = start(cli, 1, umask=0)
    jobs(cli)
    paths = [state / "live", *(state / "live").iterdir()]
    assert len(paths) == 3 and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)
    finish(cli, job)


def test_a_stale_entry_is_removed_and_its_reused_pid_left_alone(cli, state):
    job = start(cli, 1)
    [listed] = jobs(cli)
    job.signal(signal.SIGKILL)
    job.wait()
    stranger = cli.start(600, command=["sleep"])
    path = state / "live" / f"{listed['id']}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pid": stranger.pid}))
    (state / "live" / "broken.json").write_text("[")
    assert cli.run("stop", "--force", listed["id"]).returncode == 2
    assert alive(stranger.pid) and os.listdir(state / "live") == ["broken.json"]


def test_a_client_that_talks_nonsense_or_not_at_all_disturbs_nothing(cli):
    job = start(cli, 1)
    [listed] = jobs(cli)
    with registry.connect(listed["id"], 30), registry.connect(listed["id"], 30) as garbled:
        garbled.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert garbled.recv(1) == b""
        assert "Rank 0 is at" in cli.run("stacks").ok().stdout
    assert finish(cli, job).stderr == ""


def test_other_kinds_of_entry_are_listed_and_stopped(cli):
    queue = cli.folder / "queue"
    queue.write_text("PENDING\n")
    registry.register("4711", "slurm", "train.py", check=["cat", str(queue)], cancel=["rm", str(queue)])
    with subprocess.Popen(["sleep", "600"]) as kept:
        registry.register("kept", "template", "torch", pid=kept.pid)
        assert [(job["id"], job["state"]) for job in jobs(cli)] == [("4711", "pending"), ("kept", "running")]
        cli.run("stop", "kept").ok()
        cli.run("stop").ok()
    assert kept.returncode == -signal.SIGTERM and not queue.exists() and jobs(cli) == []


def test_a_node_that_does_not_answer_is_silent_and_the_rest_are_shown(cli, cluster, state):
    login = cluster.command("login", [], {"XDG_STATE_HOME": str(state.parent)})
    job = start(cli, 2, options=["--hosts", "node1,node2", "--node-timeout", 100], prefix=login)
    assert [rank["host"] for rank in jobs(cli, prefix=login)[0]["ranks"]] == ["node1", "node2"]
    frozen = [psutil.Process(pid) for pid in cluster.processes("node2")]
    try:
        for process in frozen:
            process.suspend()
        shown = cli.run("stacks", prefix=login).ok().stdout
    finally:
        for process in frozen:
            process.resume()
    assert "Rank 1 is silent" in shown and "Rank 0 is at script.py:4" in shown
    finish(cli, job)
