"""The job's store lasts as long as any rank, and rank 0 ends as it would without it."""

import pytest

pytestmark = pytest.mark.torch

BEGIN = """
    import datetime, fcntl, os, signal, subprocess, sys, time
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    def await_end(pid):
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.01)
"""
BOTH_STARTS = pytest.mark.parametrize("start", ["--preload=torch", "--cold"])


@pytest.mark.slow
@BOTH_STARTS
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("dist.destroy_process_group()", 0),
        ("os._exit(0)", 0),
        ("signal.alarm(20)", 0),
        ("raise ValueError", 1),
        ("os.kill(os.getpid(), 9)", 137),
    ],
)
def test_it_outlasts_rank_0_however_that_ends(cli, start, ending, status):
    source = f"""
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        fcntl.flock(os.open("lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
        store.set("pid", str(os.getpid()))
        store.wait(["ready"])
        {ending}
    else:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pid = int(store.get("pid"))
        store.set("ready", "")
        await_end(pid)
        fcntl.flock(open("lock"), fcntl.LOCK_EX)
        print(store.add("count", 7))
    """
    result = cli.run("-n", 2, start, cli.write(BEGIN + source))
    assert (result.returncode, result.lines) == (status, ["7"]), result


def test_so_does_one_at_a_port_of_the_programs_choice(cli, port):
    source = f"""
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{port}")
    for _ in range(2):
        dist.init_process_group("gloo")
        store, pids = dist.distributed_c10d._get_default_store(), [os.getpid()]
        dist.broadcast_object_list(pids)
        dist.barrier()
        dist.destroy_process_group()
    if rank:
        await_end(pids[0])
        print(store.add("count", 7))
    """
    assert cli.run("-n", 2, cli.write(BEGIN + source)).ok().lines == ["7"]


@pytest.mark.slow
@BOTH_STARTS
def test_rank_0_has_no_child_for_it_and_can_open_it_again_as_its_server(cli, start):
    source = """
    dist.init_process_group("gloo")
    again = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0, multi_tenant=True)
    again.set(f"from {rank}", "shared")
    print(again.get(f"from {1 - rank}").decode())
    try:
        os.wait()
    except ChildProcessError:
        print("childless")
    """
    result = cli.run("-n", 2, start, cli.write(BEGIN + source)).ok()
    assert (result.lines, result.stderr) == (["childless", "childless", "shared", "shared"], "")


@pytest.mark.slow
def test_a_program_may_try_again_when_its_peer_is_late(cli):
    source = """
    if rank == 0:
        try:
            next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=1)))
        except dist.DistStoreError as error:
            print("timed out" * ("1/2" in str(error)))
            open("late", "w").close()
    while not os.path.exists("late"):
        time.sleep(0.01)
    dist.init_process_group("gloo")
    dist.barrier()
    """
    assert cli.run("-n", 2, cli.write(BEGIN + source)).ok().lines == ["timed out"]


@pytest.mark.slow
def test_children_that_rank_0_leaves_do_not_hold_the_port(cli, port):
    source = """
    def leave_a_child():
        if sys.argv[1:] and rank == 0 and os.fork() == 0:
            time.sleep(600)
    leave_a_child()
    dist.init_process_group("gloo")
    leave_a_child()
    """
    words = ["-n", 2, f"--master-port={port}", cli.write(BEGIN + source)]
    assert "left running" in cli.run(*words, "leave").ok().stderr
    try:
        cli.run(*words).ok()
    finally:
        cli.run("stop").ok()
