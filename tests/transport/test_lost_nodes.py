"""Nodes that die, freeze or are cut off, and drivers and agents that are killed."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from cluster.ways import SSH, WAITER, WAYS, each_way, hosts_of_waiters
from support.waiting import alive, until


def named(lab, host, *words):
    """The processes on `host` whose command line has one of the words."""
    found = []
    for pid in lab.processes(host):
        with contextlib.suppress(psutil.NoSuchProcess):
            if set(words) & set((process := psutil.Process(pid)).cmdline()):
                found.append(process)
    return found


def ranks_on(lab, host):
    """With their children."""
    return named(lab, host, "script.py", "600")


def assert_lost(cli, result, victim):
    assert result.returncode == 125, result
    report = cli.report()
    assert [(cause["kind"], cause["host"], cause["ranks"]) for cause in report["causes"]] == [
        ("node_lost", victim, [2])
    ], result
    assert victim in result.stderr


@pytest.fixture
def mended(lab):
    yield lab
    lab.restore(*lab.nodes)


@pytest.mark.parametrize(
    "case", ["ssh-kill", "ssh-freeze", "ssh-cut", "slurm-kill", "openmpi-kill", "mpich-freeze", "queue-cut"]
)
def test_a_silent_node_is_named_and_all_ranks_stop(cli, mended, case):
    way, harm = case.split("-")
    job = WAYS[way].start(cli, mended, "--log-dir=logs", "--node-timeout=3", cli.write(WAITER))
    survivor, _, victim = hosts_of_waiters(job)
    getattr(mended, harm)(victim)
    assert_lost(cli, job.wait(), victim)
    assert not ranks_on(mended, survivor)
    until(lambda: not named(mended, "login", "/usr/bin/ssh"), "mpirun's login to the lost node to end", 10)
    if harm == "freeze":
        mended.thaw(victim)
    until(lambda: not ranks_on(mended, victim), "the lost node to stop its own ranks", 10)


def assert_the_launchers_fault(cli, result, host, words):
    [cause] = cli.report()["causes"]
    assert (result.returncode, cause["kind"], cause["host"], cause["ranks"]) == (125, "node_lost", host, [])
    assert "launcher's machine" in result.stderr and words in result.stderr, result


@pytest.mark.parametrize(
    "way, harm, words",
    [("openmpi", "freeze", "did not run"), ("ssh", "cut", "cut off")],
)
def test_a_launcher_that_sleeps_or_is_cut_off_blames_no_node(cli, lab, way, harm, words):
    job = WAYS[way].start(cli, lab, "--log-dir=logs", "--node-timeout=3", cli.write(WAITER))
    hosts_of_waiters(job)
    getattr(lab, harm)("login")
    try:
        until(lambda: not any(ranks_on(lab, node) for node in lab.nodes), "the nodes to give up", 15)
        if harm == "cut":
            job.wait()
    finally:
        (lab.thaw if harm == "freeze" else lab.heal)("login")
    assert_the_launchers_fault(cli, job.wait(), "login", words)


def suspend(lab, hosts, seconds):
    """They go on one after another, as a scheduler's nodes do."""
    for host in hosts:
        lab.freeze(host)
    time.sleep(seconds)
    for host in hosts:
        lab.thaw(host)
        time.sleep(0.5)


def test_a_suspension_counts_against_no_limit_and_excuses_no_later_loss(cli, mended):
    words = ["--log-dir=logs", "--node-timeout=5", "--hang-timeout=5", cli.write(WAITER)]
    job = SSH.start(cli, mended, *words)
    hosts_of_waiters(job)
    suspend(mended, ["node1", "login", "node2"], 6)
    time.sleep(2)  # for some beats
    assert job.popen.poll() is None, job.stderr
    named(mended, "node2", "script.py")[0].parent().kill()
    assert_lost(cli, job.wait(), "node2")


def test_slurm_may_suspend_the_nodes_while_the_launcher_runs_on(cli, mended):
    words = ["--log-dir=logs", "--node-timeout=4", "--hang-timeout=4", cli.write(WAITER)]
    job = WAYS["slurm"].start(cli, mended, *words)
    victim = hosts_of_waiters(job)[2]
    pause = "job=$(squeue -h -o %i); scontrol suspend $job; sleep 9; scontrol resume $job; sleep 2"
    assert mended.run("login", ["sh", "-ec", pause]).returncode == 0
    assert job.popen.poll() is None, job.stderr
    mended.cut(victim)
    assert_lost(cli, job.wait(), victim)


def test_joined_nodes_survive_a_suspension_and_one_that_sleeps_alone_says_so(cli, mended):
    words = [
        "--nnodes=2",
        "--master-addr=node1",
        "--master-port=29631",
        "--node-timeout=4",
        cli.write(WAITER),
    ]
    jobs = [
        cli.start(f"--node-rank={rank}", *words, prefix=mended.command(host, []))
        for rank, host in enumerate(["node1", "node2"])
    ]
    for job in jobs:
        job.wait_for(" is on ")
    suspend(mended, ["node1", "node2"], 5)
    time.sleep(2)  # for some beats
    assert [job.popen.poll() for job in jobs] == [None, None]
    mended.freeze("node2")
    assert "node2 (rank 1) was lost" in jobs[0].wait().stderr
    mended.thaw("node2")
    assert "node2 was lost: it is the launcher's machine" in jobs[1].wait().stderr


def test_by_default_a_short_cut_is_survived_and_a_long_one_ends_within_30_s(cli, mended):
    """All transports at once, since each of these waits is long. A queue's job would fill the nodes."""
    cli.write(WAITER)
    jobs = [WAYS[name].start(cli, mended, "script.py") for name in ("slurm", "ssh", "openmpi", "mpich")]
    for job in jobs:
        hosts_of_waiters(job)
    mended.cut("node2")
    time.sleep(5)
    mended.heal("node2")
    time.sleep(4)  # for TCP to send again
    assert [job.popen.poll() for job in jobs] == [None] * len(jobs)
    mended.cut("node2")
    until(lambda: not ranks_on(mended, "node2") and all(job.popen.poll() for job in jobs), "the end", 30)
    for job in jobs:
        assert (job.wait().returncode, "node2" in job.stderr) == (125, True)


@each_way()
def test_a_killed_agent_is_named_at_once(cli, lab, way):
    job = way.start(cli, lab, "--log-dir=logs", "--node-timeout=600", cli.write(WAITER))
    victim = hosts_of_waiters(job)[2]
    [rank] = named(lab, victim, "script.py")
    rank.parent().kill()
    result = job.wait(30)
    assert_lost(cli, result, victim)
    assert "killed by signal 9" in result.stderr


@each_way()
def test_killing_the_driver_cleans_every_node(cli, lab, way):
    # The allocation is kept, or Slurm would do the cleaning.
    keeping = way._replace(around=(*way.around, "sh", "-c", '"$@"; read line', "sh"))
    read_fd, write_fd = os.pipe()
    job = keeping.start(cli, lab, cli.write(WAITER), stdin=read_fd)
    os.close(read_fd)
    hosts_of_waiters(job)
    [driver] = (process for process in named(lab, "login", "script.py") if process.name() == "rankrun")
    doomed = driver.children(recursive=True)
    driver.kill()
    until(lambda: not any(map(lab.processes, lab.nodes)), "the nodes to be clean", 10)
    until(lambda: not any(map(alive, doomed)), "the launchers to end", 10)
    os.close(write_fd)
    job.wait()


@each_way("ssh", "slurm", "mpich")
def test_stopping_one_job_leaves_another_alone(cli, lab, way):
    cli.write(WAITER)
    jobs = [way.start(cli, lab, f"--log-dir=logs{number}", "script.py") for number in (0, 1)]
    for job in jobs:
        hosts_of_waiters(job)
    [driver] = (process for process in named(lab, "login", "--log-dir=logs0") if process.name() == "rankrun")
    driver.terminate()
    assert jobs[0].wait().returncode == 128 + signal.SIGTERM
    cli.write("", "finish")
    jobs[1].wait().ok()


@each_way("ssh", "slurm", "openmpi", "mpich")
def test_a_restart_replaces_only_the_lost_agent(cli, lab, way):
    job = way.start(cli, lab, "--log-dir=logs", "--max-restarts=1", cli.write(WAITER))
    hosts_of_waiters(job)
    kept = named(lab, "node1", "script.py")[0].parent()
    named(lab, "node2", "script.py")[0].parent().kill()
    job.wait_for(" is on ", 6)
    assert named(lab, "node1", "script.py")[0].parent() == kept
    cli.write("", "finish")
    job.wait().ok()
    assert [attempt["causes"][0]["kind"] for attempt in cli.report()["attempts"]] == ["node_lost"]


def test_a_spare_takes_the_place_of_a_dead_node(cli, mended):
    words = ["--hosts=node[1-3]", "--nnodes=2", "--max-restarts=1", "--node-timeout=3", "--log-dir=logs"]
    job = SSH._replace(words=words).start(cli, mended, cli.write(WAITER))
    assert hosts_of_waiters(job, 2) == ["node1", "node2"]
    mended.kill("node2")
    job.wait_for("rank 1 is on node3")
    cli.write("", "finish")
    job.wait().ok()
