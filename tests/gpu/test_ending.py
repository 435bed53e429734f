"""What only a card can show of a rank's end: work that is still queued, and CUDA in the ranks that follow."""

import pytest
from support.nccl_jobs import MARKS, REAL

pytestmark = [*MARKS, pytest.mark.skipif(not REAL, reason="needs a GPU")]


def test_a_send_that_is_still_queued_at_the_exit_arrives(nccl):
    source = """
        loss = join().add_(rank)
        for seconds in (0, 3):  # the first transfer connects the pair, and so waits
            if rank == 1:
                long_kernel(seconds)
                dist.isend(loss.add_(1), 0)
            else:
                dist.recv(loss, 1)
                print(loss.item())
    """
    assert nccl.job(source, ranks=2).wait().ok().lines == ["2.0", "3.0"]


def test_the_ranks_of_a_restart_use_the_card_after_a_cuda_error(nccl):
    source = """
        loss = join()
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            failing_kernel()
            loss.item()
        dist.all_reduce(loss.add_(1))
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], loss.item())
        dist.destroy_process_group()
    """
    assert nccl.job(source, "--max-restarts", 1, ranks=2).wait().ok().lines == ["1 2.0"] * 2
