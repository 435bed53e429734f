"""After a failure, ranks get to save, and the report hides nothing meanwhile."""

import signal

import pytest

NEVER = "--grace=600"  # it would outlast the test's deadline, so none of it may be waited for in vain
BEGIN = """
    import os, signal, sys, threading, time
    rank = int(os.environ["RANK"])
    def save():
        print("saving")
        while not os.path.exists("proceed"):
            time.sleep(0.01)
        print("saved", rank)
    def meet():
        open(f"arrived{rank}", "w").close()
        while not (os.path.exists("arrived0") and os.path.exists("arrived1")):
            time.sleep(0.01)
"""
GLOO = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""


def saves(cli, ranks, source):
    """Lets the saving go on only once the cause has been printed."""
    job = cli.start("-n", ranks, NEVER, "--log-dir=logs", cli.write(BEGIN + source))
    job.wait_for("saving").wait_for("ValueError: bad batch").wait_for("to save and end")
    (cli.folder / "proceed").touch()
    result = job.wait()
    assert result.returncode == 1 and "SIGKILL" not in result.stderr, result
    assert [(cause["ranks"], cause["kind"]) for cause in cli.report()["causes"]] == [([1], "exception")]
    return [line for line in result.lines if line.startswith("saved")]


def test_the_failing_ranks_threads_finish(cli):
    source = """
    if rank == 1:
        threading.Thread(target=save).start()
        raise ValueError("bad batch")
    time.sleep(600)
    """
    assert saves(cli, 2, source) == ["saved 1"]


def test_a_peers_handler_finishes(cli):
    source = """
    signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit()))
    meet()
    while rank == 0:
        time.sleep(0.01)
    raise ValueError("bad batch")
    """
    assert saves(cli, 2, source) == ["saved 0"]


def test_a_peer_that_handles_an_error_of_its_own_finishes(cli):
    source = """
    try:
        raise ValueError("bad batch")
    finally:
        meet()
        rank or save()
    """
    assert saves(cli, 2, source) == ["saved 0"]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("step", [0, 2], ids=["blocked", "computing"])
def test_peers_get_their_error_and_run_their_finally(cli, step):
    """Rank 2 waits for rank 0 alone, and so learns of the failure only when that has saved."""
    source = f"""
    import torch
    if rank == 1:
        raise ValueError("bad batch")
    try:
        time.sleep({step})
        dist.recv(torch.ones(1), 1 if rank == 0 else 0)
    finally:
        save()
    """
    assert saves(cli, 3, GLOO + source) == ["saved 0", "saved 2"]
    assert [rank["signal"] for rank in cli.report()["ranks"]] == [None] * 3


@pytest.mark.slow
@pytest.mark.torch
def test_a_peers_handler_runs_once_though_its_next_collective_would_end_it(cli):
    """Rank 2 has no handler, and so holds the general SIGTERM back."""
    source = """
    rank or signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit()))
    dist.barrier()
    if rank == 1:
        raise ValueError("bad batch")
    with open("log", "w"):
        time.sleep(3)
        dist.barrier()
    """
    assert saves(cli, 3, GLOO + source) == ["saved 0"]


@pytest.mark.slow
@pytest.mark.torch
def test_a_peer_that_catches_the_error_runs_its_exit_handlers(cli):
    source = """
    import atexit
    if rank == 1:
        raise ValueError("bad batch")
    atexit.register(save)
    try:
        dist.barrier()
    except RuntimeError:
        pass
    """
    assert saves(cli, 2, GLOO + source) == ["saved 0"]


@pytest.mark.slow
@pytest.mark.torch
def test_a_peer_that_never_communicates_again_is_stopped(cli):
    source = """
    assert rank != 1
    with open("log", "w"):
        time.sleep(600)
    """
    assert cli.run("-n", 2, NEVER, "--log-dir=logs", cli.write(BEGIN + GLOO + source)).returncode == 1
    assert cli.report()["ranks"][0]["signal"] == signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "fate"),
    [
        ("rank and threading.Thread(target=save).start()", "Rank 1 was still running when the grace ended"),
        ("try: assert rank\n    except Exception: meet(); save()", "Rank 0 was still cleaning up"),
    ],
    ids=["thread", "handler"],
)
def test_a_rank_that_the_grace_cuts_short_is_named(cli, source, fate):
    rest = "\n    meet()\n    time.sleep(600 * (1 - rank))\n    raise ValueError"
    result = cli.run("-n", 2, "--grace=3", cli.write(f"{BEGIN}    {source}{rest}"))
    assert result.returncode == 1 and fate in result.stderr.splitlines()[-1], result


def test_ctrl_c_twice_ends_the_wait_and_keeps_the_cause(cli):
    source = "    threading.Thread(target=save).start()\n    raise ValueError('bad batch')"
    job = cli.start(NEVER, "--log-dir=logs", cli.write(BEGIN + source)).wait_for("to save and end")
    while job.popen.poll() is None:
        job.signal(signal.SIGINT)
    assert cli.report()["causes"][0]["message"] == "ValueError: bad batch"
    assert cli.report()["ranks"][0]["signal"] == signal.SIGKILL


def test_every_joined_node_is_told_the_cause_at_once(cli, port):
    source = """
    if rank == 1:
        threading.Thread(target=save).start()
        raise ValueError("bad batch")
    time.sleep(600)
    """
    words = ["--nnodes=2", NEVER, f"--master-port={port}", cli.write(BEGIN + source)]
    nodes = [cli.start(f"--node-rank={node}", *words) for node in (0, 1)]
    for node in nodes:
        node.wait_for("ValueError: bad batch")
    (cli.folder / "proceed").touch()
    assert [node.wait().returncode for node in nodes] == [1, 1] and "saved 1" in nodes[1].stdout
