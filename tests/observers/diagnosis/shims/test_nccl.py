"""What NCCL's entries mean, written as torch's source makes them. tests/nccl runs whole jobs."""

import sys
import time

from rankrun._observers.diagnosis.shims.nccl import BACKEND


def entry(name, number, state="scheduled", *, p2p=0, retired=None, age=0):
    return {
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": p2p,
        "is_p2p": name.startswith(("send", "recv")),
        "state": state,
        "retired": state == "completed" if retired is None else retired,
        "time_created_ns": time.time_ns() - age * 10**9,
        "timeout_ms": 600_000,
    }


def settled(*entries):
    BACKEND.settle(list(entries))
    return [(one["operation"], one["pending"]) for one in entries]


def test_torchs_forms_of_one_operation_share_a_name():
    entries = entry("all_reduce_barrier", 1, "completed", retired=False), entry("_all_gather_base", 2)
    assert settled(*entries) == [("barrier", False), ("all_gather", True)]


def test_the_forms_that_dtensor_and_compiled_code_use_are_compared_too():
    names = ["allreduce_coalesced", "all_gather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced"]
    found = settled(*(entry(name, number) for number, name in enumerate(names)))
    assert [operation for operation, _ in found] == ["all_reduce", "all_gather", "reduce_scatter"]


def test_the_members_of_a_batch_end_with_it_though_they_are_never_marked():
    first = entry("send 0->1", 0, p2p=1), entry("coalesced", 0, "completed", p2p=1)
    second = entry("recv 0<-2", 0, p2p=2), entry("coalesced", 0, p2p=2)
    assert [pending for _, pending in settled(*first, *second)] == [False, False, True, True]
    assert second[0]["peer"] == 2 and second[1]["is_p2p"]


def test_what_a_graph_captured_is_not_pending_once_a_later_collective_has_ended():
    entries = entry("all_reduce", 1), entry("broadcast", 2, "completed")
    assert settled(*entries) == [("all_reduce", False), ("broadcast", False)]


def test_a_collective_that_the_watchdog_cut_short_stays_pending():
    cut = entry("all_reduce", 2, "completed", retired=False, age=700)
    assert settled(entry("all_reduce", 1, "completed", age=701), cut)[1] == ("all_reduce", True)


def test_without_a_watchdog_nothing_is_retired_and_nothing_looks_cut_short():
    assert settled(entry("all_reduce", 1, "completed", retired=False, age=700)) == [("all_reduce", False)]


def test_with_a_blocking_wait_only_a_call_that_has_not_returned_is_pending(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    caller = sys._getframe(1)
    here, gone = (
        {"filename": caller.f_code.co_filename, "line": line, "name": ""} for line in (caller.f_lineno, 0)
    )
    for frame, pending in ((here, True), (gone, False)):
        entries = [entry("all_reduce", number) | {"frames": [gone, frame]} for number in (1, 2)]
        assert settled(*entries) == [("all_reduce", False), ("all_reduce", pending)]


def test_the_counters_tell_of_a_wait():
    assert [BACKEND.is_waiting({"0": pair}) for pair in ((9, 9), (10, 9), (1, 9))] == [False, True, True]
