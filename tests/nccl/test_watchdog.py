"""torch's watchdog aborts the ranks that wait. The report must name the one that they waited for."""

import pytest
from support.nccl_jobs import HASTY_WATCHDOG, MARKS

pytestmark = MARKS


def last_words(result):
    return result.stderr[result.stderr.rindex("rankrun: job ") :]


def test_a_time_out_blames_the_rank_that_did_not_come(nccl):
    source = """
        loss = join(timeout=2)
        if rank == 1:
            time.sleep(601)
        dist.all_reduce(loss)
        loss.item()
        time.sleep(600)
    """
    result = nccl.job(source, env=HASTY_WATCHDOG).wait()
    assert nccl.causes() == [("hang", [1])], result
    assert nccl.place("sleep(601)") in last_words(result) and "frame #" not in last_words(result), result


def test_the_errors_of_ranks_that_the_watchdog_released_are_no_cause(nccl):
    """It aborts the communicator before the process, so the program runs on with a wrong result."""
    source = """
        loss = join(timeout=2)
        if rank == 1:
            time.sleep(601)
        dist.all_reduce(loss.add_(1))
        assert loss.item() == size, "a wrong sum"
    """
    result = nccl.job(source, env=HASTY_WATCHDOG).wait()
    assert nccl.causes() == [("hang", [1])], result


def test_a_blocking_wait_that_times_out_blames_the_rank_that_did_not_come(nccl):
    source = """
        loss = join(timeout=2)
        if rank == 1:
            time.sleep(601)
        dist.all_reduce(loss, async_op=True).wait()
    """
    result = nccl.job(source, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}).wait()
    assert nccl.causes() == [("hang", [1])], result


def test_a_lost_peer_is_the_cause_though_it_ends_after_the_others(nccl):
    source = """
        loss = join()
        try:
            if rank == 1:
                raise ValueError("bad batch")
            dist.all_reduce(loss)
            loss.item()
            time.sleep(600)
        finally:
            dist.destroy_process_group()
            time.sleep(3)
    """
    result = nccl.job(source, env=HASTY_WATCHDOG).wait()
    assert (result.returncode, nccl.causes()) == (1, [("exception", [1])]), result
    assert "ValueError: bad batch" in last_words(result) and "frame #" not in last_words(result), result


@pytest.mark.parametrize("finder", ["watchdog", "program"])
def test_a_cuda_error_is_a_cause(nccl, finder):
    source = f"""
        loss = join()
        time.sleep(0.5)
        if rank == 1:
            long_kernel(1)
            failing_kernel()
            {"dist.all_reduce(loss); time.sleep(600)" if finder == "watchdog" else "loss.item()"}
        dist.all_reduce(loss)
        loss.item()
        time.sleep(600)
    """
    result = nccl.job(source, env=HASTY_WATCHDOG).wait()
    (cause,) = nccl.report()["causes"]
    assert cause["ranks"] == [1] and "CUDA error: device-side assert triggered" in cause["message"], result
    assert "device-side assert" in last_words(result) and "frame #" not in last_words(result), result
