"""Ctrl-C frees or ends ranks that are blocked in native code, and costs no rank what it would have saved."""

import os
import signal

import pytest
from support.nccl_jobs import need_the_stand_in
from support.running import ROOT

pytestmark = pytest.mark.torch

NEVER = "--grace=600"  # it would outlast the test's deadline
BEGIN = """
    import atexit, os, signal, socket, sys, threading, time
    import torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    def save():
        print("saved", rank)
    def announce():
        '''Speaks once the main thread stays at one instruction. It keeps deadlocks unproven.'''
        main, places = threading.main_thread().ident, []
        while len(places) < 4 or len(set(places[-4:])) > 1:
            frame = sys._current_frames()[main]
            places.append((frame.f_code, frame.f_lasti))
            time.sleep(0.1)
        print("blocked")
        time.sleep(600)
    watch = threading.Thread(target=announce, daemon=True).start
"""
GLOO = BEGIN + "    dist.init_process_group('gloo')\n    dist.barrier()\n"
NCCL = f"""{BEGIN}
    import nccl_stand_in
    dist.init_process_group("nccl")
    dist.barrier()
    x = torch.ones(1)
"""
WITH_STAND_IN = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/support"), os.environ.get("PYTHONPATH", "")])
}


def interrupt(cli, source, number=signal.SIGINT, **options):
    job = cli.start("-n", 2, NEVER, "--log-dir=logs", cli.write(source), **options)
    job.wait_for("blocked", 2).signal(number)
    return job


def interrupt_nccl(cli, source):
    need_the_stand_in()
    return interrupt(cli, NCCL + source, env=WITH_STAND_IN)


def saved(job, number=signal.SIGINT):
    result = job.wait(60)
    assert result.returncode == 128 + number and "SIGKILL" not in result.stderr, result
    return [line for line in result.lines if line.startswith("saved")]


@pytest.mark.parametrize(
    "call",
    ["dist.barrier(groups[rank])", "dist.recv(x, 1 - rank)", "dist.irecv(x, 1 - rank).wait()"],
)
def test_ranks_that_are_blocked_in_gloo_get_their_keyboard_interrupt(cli, call):
    source = f"""
    groups, x = [dist.new_group(), dist.new_group()], torch.ones(1)
    watch()
    try:
        {call}
    except KeyboardInterrupt:
        save()
    """
    assert saved(interrupt(cli, GLOO + source)) == ["saved 0", "saved 1"]


def test_a_rank_that_its_peers_end_frees_runs_all_of_its_finally(cli):
    source = """
    watch()
    try:
        dist.irecv(torch.ones(1), 0).wait() if rank else time.sleep(600)
    finally:
        save()
    """
    assert saved(interrupt(cli, GLOO + source)) == ["saved 0", "saved 1"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ranks_with_a_handler_keep_their_connections_for_a_thread_that_saves(cli, number):
    source = f"""
    asked, side = threading.Event(), dist.new_group()
    signal.signal({number}, lambda *_: asked.set())
    def upload():
        time.sleep(0 if rank else 4)
        dist.barrier(side)
        save()
    watch()
    asked.wait()
    (saver := threading.Thread(target=upload, daemon=True)).start()
    if rank:
        saver.join()
    dist.barrier()
    saver.join()
    """
    assert saved(interrupt(cli, GLOO + source, number), number) == ["saved 0", "saved 1"]


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["finish()", "threading.Thread(target=finish).start(); dist.recv(x, 1)"])
def test_no_connection_is_broken_while_a_rank_may_yet_need_it(cli, slow):
    source = f"""
    asked, x = threading.Event(), torch.ones(1)
    signal.signal(signal.SIGINT, lambda *_: asked.set())
    def finish():
        asked.wait()
        time.sleep(3)
        dist.send(x, 1)
    watch()
    if rank == 0:
        asked.wait()
        {slow}
    else:
        dist.recv(x, 0)
        {"dist.send(x, 0)" if "Thread" in slow else "pass"}
    dist.barrier()
    save()
    """
    assert saved(interrupt(cli, GLOO + source)) == ["saved 0", "saved 1"]


def test_ranks_that_wait_for_a_group_to_form_run_their_clean_up(cli):
    source = """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    watch()
    try:
        dist.init_process_group("gloo", store=store, rank=0, world_size=2)
    finally:
        save()
    """
    assert saved(interrupt(cli, BEGIN + source)) == ["saved 0", "saved 1"]


def test_ranks_that_dial_a_store_in_vain_are_ended(cli):
    source = """
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    watch()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{deaf.getsockname()[1]}", rank=1, world_size=2)
    """
    assert saved(interrupt(cli, BEGIN + source)) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_behind_nccl_are_ended_if_they_have_nothing_to_run(cli):
    source = """
    watch()
    if rank == 0:
        time.sleep(600)
    with torch.no_grad():
        dist.all_reduce(x)
        x.item()
    """
    assert saved(interrupt_nccl(cli, source)) == []
    assert cli.report()["ranks"][1]["signal"] == signal.SIGINT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_behind_nccl_keep_their_grace_if_one_has_clean_up_code(cli):
    source = """
    watch()
    nccl_stand_in.long_kernel(6)
    dist.all_reduce(x)
    if rank == 0:
        x.item()
    try:
        x.item()
    finally:
        save()
    """
    job = interrupt_nccl(cli, source)
    assert saved(job) == ["saved 1"]
    assert [rank["signal"] for rank in cli.report()["ranks"]] == [None, None]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_slow_nccl_operation_after_the_keyboard_interrupt_is_awaited(cli):
    source = """
    watch()
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        pass
    nccl_stand_in.long_kernel(3)
    dist.all_reduce(x)
    x.item()
    save()
    """
    assert saved(interrupt_nccl(cli, source)) == ["saved 0", "saved 1"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_behind_a_gpu_that_is_only_slow_run_their_exit_handlers(cli):
    source = """
    atexit.register(save)
    watch()
    nccl_stand_in.long_kernel(6)
    dist.all_reduce(x)
    x.item()
    """
    assert saved(interrupt_nccl(cli, source)) == ["saved 0", "saved 1"]
