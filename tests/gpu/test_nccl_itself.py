"""What rankrun believes of torch's NCCL backend. No rankrun runs here.

The stand-in and a GPU must give the same values, so a failure on a GPU shows where the stand-in is wrong.
"""

import json
import re
import signal

import pytest
from support.nccl_jobs import HASTY_WATCHDOG, MARKS

pytestmark = MARKS

RECORDER = """
import pickle
from torch._C._distributed_c10d import _dump_fr_trace_json, _dump_nccl_trace, _dump_nccl_trace_json
def ones(*shape): return torch.ones(shape, device=device)
def dump(entries=True): return json.loads(_dump_nccl_trace_json(includeCollectives=entries, onlyActive=False))
def status(): return dump(False)["pg_status"]
"""


def in_order(text, *patterns):
    for pattern in patterns:
        found = re.search(pattern, text)
        assert found, f"no {pattern!r} in what is left:\n{text}"
        text = text[found.end() :]


def test_collectives_give_the_right_values(nccl, port):
    source = """
        join()
        def mine(*shape): return torch.full(shape, rank + 1.0, device=device)
        total, first, share, both = mine(1), mine(1), mine(1), mine(2)
        dist.all_reduce(total)
        dist.broadcast(first, 0)
        dist.reduce_scatter_tensor(share, mine(2), dist.ReduceOp.MAX)
        dist.all_gather_into_tensor(both, mine(1))
        swapped, large, names = mine(2), mine(1 << 20), [None, None]
        dist.all_to_all_single(swapped, mine(2))
        dist.recv(large, 0) if rank else dist.send(large, 1)
        dist.all_gather_object(names, f"rank {rank}")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
        for _ in range(3):
            model(mine(1)).backward()
        values = [total, first, share, both, swapped, large.mean(), model.module.weight.grad[0]]
        print(*(value.tolist() for value in values), names)
        dist.destroy_process_group()
    """
    for rank in nccl.without_rankrun(source, port, ranks=2):
        expected = "[3.0] [1.0] [2.0] [1.0, 2.0] [1.0, 2.0] 1.0 [4.5] ['rank 0', 'rank 1']\n"
        assert rank.wait().ok().stdout == expected


def test_what_the_recorder_holds(nccl, port):
    source = f"""{RECORDER}
start()
seen = {{"at first": status()}}
dist.new_group([1])
pair = dist.new_group([0, 1])
dist.all_reduce(ones(2, 3))
dist.barrier()
dist.broadcast(ones(2).long(), 1, group=pair)
dist.all_gather([ones(4), ones(4)], ones(4))
dist.all_gather_into_tensor(ones(8), ones(4))
dist.reduce_scatter(ones(4), [ones(4), ones(4)])
dist.reduce_scatter_tensor(ones(4), ones(8))
dist.all_gather([ones(1), ones(2)], ones(rank + 1))
dist.recv(ones(5), 0) if rank else dist.send(ones(5), 1)
dist.batch_isend_irecv([dist.P2POp(call, ones(6), 1 - rank) for call in (dist.isend, dist.irecv)])
torch.cuda.synchronize()
while not all(entry["retired"] for entry in dump()["entries"] if entry["state"] == "completed"):
    time.sleep(0.01)
seen["json"], seen["cheap"], seen["gloo's"] = dump(), dump(False), json.loads(_dump_fr_trace_json())
seen["frames"] = pickle.loads(_dump_nccl_trace())["entries"][0]["frames"]
seen["uid"] = pair._get_backend(torch.device("cuda")).uid
seen["count"] = dist.group.WORLD._get_sequence_number_for_group()
print(json.dumps(seen))
dist.destroy_process_group()
"""
    first, second = (json.loads(rank.wait().ok().stdout) for rank in nccl.without_rankrun(source, port, 2))
    entries = first["json"]["entries"]
    keys = ["profiling_name", "collective_seq_id", "p2p_seq_id", "is_p2p"]
    keys += ["input_sizes", "output_sizes", "retired"]
    assert [tuple(entry[key] for key in keys) for entry in entries] == [
        ("nccl:all_reduce", 1, 0, False, [[2, 3]], [[2, 3]], True),
        ("nccl:all_reduce_barrier", 2, 0, False, [[1]], [[1]], True),
        ("nccl:broadcast", 1, 0, False, [[2]], [[2]], True),
        ("nccl:all_gather", 3, 0, False, [[4]], [[2, 4]], True),
        ("nccl:_all_gather_base", 4, 0, False, [[4]], [[8]], True),
        ("nccl:reduce_scatter", 5, 0, False, [[2, 4]], [[4]], True),
        ("nccl:_reduce_scatter_base", 6, 0, False, [[8]], [[4]], True),
        ("nccl:_broadcast_oop", 7, 0, False, [[1]], [[1]], False),
        ("nccl:_broadcast_oop", 7, 0, False, [[2]], [[2]], False),
        ("nccl:ALLGATHER_coalesced", 7, 0, False, [], [], True),
        ("nccl:send 0->1", 7, 1, True, [[5]], [[5]], True),
        ("nccl:send 0->1", 7, 2, True, [[6]], [[6]], False),
        ("nccl:recv 0<-1", 7, 2, True, [[6]], [[6]], False),
        ("nccl:coalesced", 7, 2, False, [], [], True),
    ]
    assert all(entry["state"] == ("completed" if entry["retired"] else "scheduled") for entry in entries)
    assert (entries[0]["process_group"], entries[0]["timeout_ms"]) == (["0", "default_pg"], 600000)
    assert (entries[2]["process_group"][0], entries[2]["input_dtypes"]) == ("2", ["Long"])
    # A rank counts only the groups that it is in.
    assert [(seen["uid"], seen["json"]["entries"][2]["pg_id"]) for seen in (first, second)] == [
        (1, 1),
        (2, 2),
    ]
    # The status ends on the number of the last transfer, though there were 7 collectives.
    numbers = {"enqueued": "2", "started": "-1", "completed": "2"}
    assert first["cheap"]["pg_status"]["0"] == {f"last_{key}_collective": n for key, n in numbers.items()}
    assert (first["count"], first["at first"], list(first["cheap"]["pg_status"])) == (7, {}, ["0", "1"])
    assert first["cheap"]["pg_config"]["0"] == {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}
    assert "entries" not in first["cheap"] and "frames" not in entries[0]
    assert "entries" not in first["gloo's"] and first["gloo's"]["pg_status"] == {}
    assert [frame["name"] for frame in first["frames"]] == ["all_reduce", "wrapper", "<module>"]


def test_the_host_runs_ahead_and_then_blocks_where_only_another_thread_can_look(nccl, port):
    source = f"""{RECORDER}
import glob, signal, threading
def look():
    while sys._current_frames()[main].f_code is not wait.__code__:
        time.sleep(0.01)
    time.sleep(0.5)
    signal.pthread_kill(main, signal.SIGUSR1)
    time.sleep(0.5)
    print(*status()["0"].values(), *(entry["state"] for entry in dump()["entries"]))
    print(sys._current_frames()[main].f_code.co_name, len(sys._current_frames()))
def wait():
    loss.item()
loss, main = join(), threading.get_ident()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
long_kernel(4)
dist.all_reduce(loss)
dist.all_reduce(loss, async_op=True).wait()
threading.Thread(target=look).start()
wait()
print(*sorted(open(name).read().strip() for name in glob.glob("/proc/self/task/*/comm")))
dist.destroy_process_group()
"""
    *lines, threads = nccl.without_rankrun(source, port)[0].wait().ok().stdout.splitlines()
    assert lines == ["1 3 -1 completed scheduled scheduled", "wait 2", "handled"]
    assert "pt_nccl_heartbt pt_nccl_watchdg" in threads


def test_the_first_collective_blocks_before_it_has_an_entry(nccl, port):
    source = f"""{RECORDER}
import threading
def look():
    while dist.group.WORLD._get_sequence_number_for_group() == 0:
        time.sleep(0.01)
    time.sleep(0.5)
    print(status(), "entries" in dump(), sys._current_frames()[threading.main_thread().ident].f_code.co_name)
    open("looked", "w").close()
start()
if rank == 0:
    threading.Thread(target=look).start()
while rank == 1 and not os.path.exists("looked"):
    time.sleep(0.01)
dist.all_reduce(ones(1))
dist.destroy_process_group()
"""
    outputs = [rank.wait().ok().stdout for rank in nccl.without_rankrun(source, port, ranks=2)]
    assert outputs == ["{} False all_reduce\n", ""]


def aborted_with(result, what, *earlier):
    assert result.returncode == -signal.SIGABRT and "Traceback" not in result.stderr, result
    in_order(
        result.stderr,
        *earlier,
        "terminate called after throwing an instance of 'c10::DistBackendError'\n",
        r"  what\(\):  \[PG ID 0 PG GUID 0\(default_pg\) Rank \d\] "
        f"Process group watchdog thread terminated with exception: {what}",
        r"\nException raised from \w+ at .*\(most recent call first\):\nframe #0: ",
        r"\nException raised from run at .*ProcessGroupNCCL.cpp:\d+ \(most recent call first\):\nframe #0: ",
    )


def test_the_words_of_a_time_out(nccl, port):
    source = """
        loss = join(timeout=1)
        if rank == 1:
            dist.all_reduce(loss)
            loss.item()
        time.sleep(600)
    """
    variables = HASTY_WATCHDOG | {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "5"}
    straggler, waiter = nccl.without_rankrun(source, port, ranks=2, env=variables)
    caught = (
        r"\[Rank 1\] Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=2, OpType=ALLREDUCE, "
        r"NumelIn=1, NumelOut=1, Timeout\(ms\)=1000\) ran for \d+ milliseconds before timing out\."
    )
    aborted_with(
        waiter.wait(),
        caught,
        rf"\[rank1\]:\[E\d+ [\d:.]+ ProcessGroupNCCL.cpp:\d+\] {caught}",
        "failure detected by watchdog at work sequence id: 2 PG status: last enqueued work: 2,",
        r"Stack trace of the failed collective: \n#0 all_reduce from .*\n.*\n#2 <module> from .*script.py:4",
        "To avoid data inconsistency, we are taking the entire process down.",
    )
    result = straggler.wait()
    assert result.returncode == -signal.SIGABRT, result
    in_order(
        result.stderr,
        "Observed flight recorder dump signal from another rank via TCPStore.",
        "Received a dump signal due to a collective timeout from  rank 1 .* Last enqueued NCCL work: 1,",
        "Terminating the process after attempting to dump debug info, due to collective timeout or exception",
    )


def test_the_words_of_a_lost_peer(nccl, port):
    source = """
        loss = join()
        if rank == 1:
            os._exit(9)
        dist.all_reduce(loss)
        loss.item()
        time.sleep(600)
    """
    survivor, _ = nccl.without_rankrun(source, port, ranks=2, env=HASTY_WATCHDOG)
    error = (
        "NCCL error: remote process exited or there was a network error, NCCL version .*\n"
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
        "prematurely.\nLast error:\n"
    )
    aborted_with(survivor.wait(), error, f"raised the following async exception: {error}")


@pytest.mark.parametrize("finder", ["watchdog", "program"])
def test_the_words_of_a_cuda_error(nccl, port, finder):
    last = {"watchdog": "dist.all_reduce(loss); time.sleep(600)", "program": "loss.item()"}[finder]
    source = f"loss = join(); time.sleep(0.5); long_kernel(1); failing_kernel(); {last}"
    result = nccl.without_rankrun(source, port)[0].wait()
    if finder == "watchdog":
        aborted_with(result, "CUDA error: device-side assert triggered\n")
    else:
        assert "AcceleratorError: CUDA error: device-side assert triggered\n" in result.stderr, result
