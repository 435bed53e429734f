"""Ctrl-C ends ranks that wait for NCCL in vain, and costs no rank what it would have saved."""

import signal

from support.blocked_ranks import BEGIN, interrupt, saved
from support.nccl_jobs import MARKS

pytestmark = MARKS

JOINED = f"""{BEGIN}
    from gpu_rank import join, long_kernel
    x = join()
"""


def test_ranks_behind_nccl_are_ended_if_they_have_nothing_to_run(nccl):
    source = """
    watch()
    if rank == 0:
        time.sleep(600)
    with torch.no_grad():
        dist.all_reduce(x)
        x.item()
    """
    assert saved(interrupt(nccl, JOINED + source)) == []
    assert nccl.report()["ranks"][1]["signal"] == signal.SIGINT


def test_ranks_behind_nccl_keep_their_grace_if_one_has_clean_up_code(nccl):
    source = """
    watch()
    long_kernel(6)
    dist.all_reduce(x)
    if rank == 0:
        x.item()
    try:
        x.item()
    finally:
        save()
    """
    assert saved(interrupt(nccl, JOINED + source)) == ["saved 1"]
    assert [rank["signal"] for rank in nccl.report()["ranks"]] == [None, None]


def test_a_slow_nccl_operation_after_the_keyboard_interrupt_is_awaited(nccl):
    source = """
    watch()
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        pass
    long_kernel(3)
    dist.all_reduce(x)
    x.item()
    save()
    """
    assert saved(interrupt(nccl, JOINED + source)) == ["saved 0", "saved 1"]


def test_ranks_behind_a_gpu_that_is_only_slow_run_their_exit_handlers(nccl):
    source = """
    atexit.register(save)
    watch()
    long_kernel(6)
    dist.all_reduce(x)
    x.item()
    """
    assert saved(interrupt(nccl, JOINED + source)) == ["saved 0", "saved 1"]
