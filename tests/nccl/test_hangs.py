"""Hangs under NCCL, where the waiting ranks spin outside torch.distributed and torch waits for 10 minutes."""

import re
import signal

import pytest
from support.nccl_jobs import MARKS, REAL, one_host

pytestmark = MARKS

TRAINING = """
loss = join()
for step in range(30):
    if rank == 1 and step == 20:
        print("straggling", flush=True)
        {straggle}
    dist.all_reduce(loss)
    loss.item()
"""
STRAGGLES = {"sleeps": "time.sleep(601)", "loops": "while True: step += 1"}
BATCH = "dist.batch_isend_irecv([dist.P2POp(dist.irecv, loss, 1)])[0].wait()"
# Well short of the 60 s after which any stall gets its note.
SOON = 40
# The real NCCL takes seconds to connect in its first collective, which counts as a wait.
LIMIT = 15 if REAL else 3


def noted(nccl, straggle):
    job = nccl.job(TRAINING.format(straggle=straggle)).wait_for("straggling")
    return job.wait_for(nccl.place(straggle), timeout=SOON).wait_for("all_reduce")


@pytest.mark.parametrize("straggle", STRAGGLES.values(), ids=STRAGGLES)
def test_a_note_names_the_rank_that_has_not_entered_the_collective(nccl, straggle):
    note = noted(nccl, straggle).stderr
    assert re.search(r"ranks 0,2 have waited [\d.]+ s for rank 1\b", note), note
    assert nccl.place("dist.all_reduce") in note and nccl.place("loss.item()") in note, note


def test_ctrl_c_releases_the_waiters_and_shows_where_they_were(nccl):
    job = noted(nccl, STRAGGLES["sleeps"])
    job.signal(signal.SIGINT)
    result = job.wait(timeout=20)  # the grace is 30 s, and the waiters cannot raise KeyboardInterrupt
    report = result.stderr[result.stderr.rindex("rankrun: job ") :]
    assert result.returncode == 130 and nccl.place("loss.item()") in report, result


def test_a_rank_that_waits_in_another_group_is_not_the_straggler(nccl):
    source = """
        loss, pair = join(), dist.new_group([1, 2])
        for step in range(3):
            if rank == 1 and step == 2:
                print("straggling", flush=True)
                time.sleep(601)
            if rank:
                dist.all_reduce(loss, group=pair)
            dist.all_reduce(loss)
            loss.item()
    """
    result = nccl.job(source, "--hang-timeout", LIMIT).wait_for("straggling").wait(SOON)
    assert (result.returncode, nccl.causes()[0]) == (124, ("hang", [1])), result


@pytest.mark.parametrize(("how", "hosts"), [("sleeps", 3), ("loops", 3), ("sleeps", 1)])
def test_a_hang_timeout_blames_the_straggler(nccl, how, hosts):
    source = TRAINING.format(straggle=STRAGGLES[how])
    job = nccl.job(source, "--hang-timeout", LIMIT, env=one_host() if hosts == 1 else {})
    result = job.wait_for("straggling").wait(SOON)
    assert (result.returncode, nccl.causes()[0]) == (124, ("hang", [1])), result
    assert nccl.place(STRAGGLES[how]) in result.stderr and "all_reduce" in result.stderr, result


@pytest.mark.parametrize(
    "wait",
    [
        "dist.barrier(group)",
        "dist.recv(loss, 1); loss.item()",
        f"{BATCH}; {BATCH}; loss.item()",
        f"{BATCH}; loss.item()",
    ],
    ids=[
        "a group's first collective",
        "a pair's first transfer",
        "batches of transfers",
        "a batch with the number of the last collective",
    ],
)
def test_the_straggler_is_found_where_the_recorder_says_little(nccl, wait):
    source = f"""
        loss, group = join(), dist.new_group()
        print("joined", flush=True)
        if rank == 1:
            time.sleep(601)
        {wait}
    """
    result = nccl.job(source, "--hang-timeout", LIMIT).wait_for("joined").wait(SOON)
    assert (result.returncode, nccl.causes()[0]) == (124, ("hang", [1])), result


@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        ("dist.all_reduce(torch.ones(40, device=device))", ["float[40]", "float[32]"]),
        ("dist.all_reduce(torch.ones(32, device=device).long())", ["long[32]", "float[32]"]),
        ("dist.broadcast(torch.ones(32, device=device), 0)", ["broadcast", "all_reduce"]),
        ("dist.barrier()", ["barrier", "all_reduce"]),
    ],
    ids=["shape", "type", "operation", "barrier"],
)
def test_a_mismatch_is_the_cause_though_the_hosts_have_run_ahead(nccl, odd, shown):
    source = f"""
        loss, usual = join(), torch.ones(32, device=device)
        dist.broadcast(usual, 0)
        print("joined", flush=True)
        if rank == 1:
            {odd}
        else:
            dist.all_reduce(usual)
        for _ in range(5):
            dist.all_reduce(loss)
        loss.item()
    """
    result = nccl.job(source).wait_for("joined").wait(SOON)
    assert (nccl.report()["status"], nccl.causes()[0]) == ("deadlock", ("mismatch", [1])), result
    expected = [*shown, nccl.place(odd), nccl.place("all_reduce(usual)")]
    assert [text for text in expected if text not in result.stderr] == [], result


def test_a_rank_with_fewer_batches_is_named_though_it_destroyed_its_group(nccl):
    source = """
        join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
        print("joined", flush=True)
        for _ in range(4 if rank == 1 else 5):
            loss = model(torch.ones(4, device=device))
            loss.backward()
            loss.item()
        dist.destroy_process_group()
    """
    result = nccl.job(source).wait_for("joined").wait(SOON)
    assert (result.returncode, nccl.causes()) == (1, [("left_early", [1])]), result
