"""Healthy jobs that look stuck under NCCL. None may be stopped."""

import pytest
from support.nccl_jobs import MARKS, REAL

pytestmark = MARKS

# Under NCCL the ranks' records differ in all of these, lawfully.
VARIED = """
def ones(*shape): return torch.ones(shape, device=device)
loss = join()
pair = dist.new_group([1, 2])
if rank:
    dist.all_reduce(ones(7), group=pair)
    dist.send(ones(3), 2) if rank == 1 else dist.recv(ones(3), 1)
peers = {dist.isend: (rank + 1) % size, dist.irecv: (rank - 1) % size}
dist.batch_isend_irecv([dist.P2POp(call, ones(2), peer) for call, peer in peers.items()])[0].wait()
long_kernel(3 if rank == 2 else 0)
dist.all_gather([ones(other + 1) for other in range(size)], ones(rank + 1))
dist.all_to_all_single(ones(6), ones(3 * rank + 3), [1, 2, 3], [rank + 1] * size)
dist.gather(ones(2), [ones(2) for _ in range(size)] if rank == 0 else None)
dist.scatter(ones(2), [ones(2) for _ in range(size)] if rank == 0 else None)
dist.all_reduce(ones(2, 3) if rank else ones(6))
loss.item()
"""
JOBS = {
    "records that differ": VARIED,
    "hosts that run ahead by different amounts": """
loss = join()
long_kernel(3)
for step in range(200):
    dist.all_reduce(loss)
    if rank == 1 and step % 50 == 0:
        loss.item()
loss.item()
""",
    "evaluation on one rank": """
loss = join()
for epoch in range(2):
    for step in range(10):
        dist.all_reduce(loss)
        loss.item()
    if rank == 0:
        time.sleep(3)
    dist.barrier()
""",
    "a last send that nobody waits for": """
loss = join()
dist.all_reduce(loss)
for step in range(2):
    if rank == 0:
        dist.send(loss, 1)
    if rank == 1:
        time.sleep(3 * step)
        dist.recv(loss, 0)
""",
}


@pytest.mark.parametrize("source", JOBS.values(), ids=JOBS)
def test_it_ends_well_and_unremarked(nccl, source):
    result = nccl.job(source + "dist.destroy_process_group()\nprint('done')").wait().ok()
    assert result.lines == ["done"] * 3 and "rankrun:" not in result.stderr, result


def test_a_long_evaluation_gets_a_note_and_goes_on(nccl):
    source = """
        loss = join()
        for step in range(20):
            dist.all_reduce(loss)
            loss.item()
        while rank == 0 and not os.path.exists("evaluated"):
            time.sleep(0.01)
        dist.all_gather([loss.repeat(other + 1) for other in range(size)], loss.repeat(rank + 1))
        loss.item()
        dist.destroy_process_group()
    """
    job = nccl.job(source).wait_for("s for rank 0")
    nccl.write("", "evaluated")
    assert job.wait().ok().stderr.count("rankrun:") == 1


@pytest.mark.skipif(REAL, reason="only the stand-in keeps count")
def test_a_job_that_moves_is_never_asked_for_entries(nccl):
    """They make CUDA calls, which can hang with the GIL held."""
    source = """
        loss = join()
        for step in range(200):
            long_kernel(0.02)
            dist.all_reduce(loss)
        loss.item()
        torch._C._distributed_c10d._dump_nccl_trace_json()  # which shows that they are counted
        print(open("dumps").read().count(f"pid {os.getpid()} "))
        dist.destroy_process_group()
    """
    result = nccl.job(source, "--hang-timeout", 3, env={"NCCL_STAND_IN_DUMPS": "dumps"}).wait().ok()
    assert result.lines == ["1"] * 3, (nccl.folder / "dumps").read_text()


def test_a_rank_that_outlasts_rank_0_still_reaches_the_store(nccl):
    """torch's monitor asks the store every second, and warns each time that it is gone."""
    source = """
        join()
        if rank == 0:
            sys.exit()
        time.sleep(6)
    """
    result = nccl.job(source, ranks=2).wait().ok()
    assert "should dump" not in result.stderr and "rankrun:" not in result.stderr, result
