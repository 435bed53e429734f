"""Ctrl-C frees or ends ranks that are blocked in native code, and costs no rank what it would have saved."""

import signal

import pytest
from support.blocked_ranks import BEGIN, interrupt, saved

pytestmark = pytest.mark.torch

GLOO = BEGIN + "    dist.init_process_group('gloo')\n    dist.barrier()\n"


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
