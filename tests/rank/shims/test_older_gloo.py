"""Under any torch, gloo's threads have their names and its recorder is on, unless the user has said no."""

import pytest

pytestmark = pytest.mark.torch

BEGIN = """
        import json, os, threading
        from rankrun._rank import threads
        from rankrun._rank.shims import c10d, older_gloo

        def states(name):
            return sorted(one.state for one in threads.threads() if one.name == name)

        older_gloo.modernize()
"""


def test_the_threads_of_each_group_are_named_and_no_other(plain_torch):
    source = """
        (own := threading.Thread(target=threading.Event().wait)).start()
        start_group()
        dist.new_group(backend="cpu:gloo")
        until(lambda: states(c10d.GLOO_WORKER) == [threads.PARKED] * 4)
        until(lambda: states(c10d.GLOO_POLLER) == [threads.ASLEEP] * 2)
        assert threads.thread(own.native_id).name not in (c10d.GLOO_WORKER, c10d.GLOO_POLLER)
        dist.barrier()
    """
    plain_torch.check(BEGIN + source, ranks=2)


@pytest.mark.proof
@pytest.mark.parametrize("size", [None, 0, 1])
def test_the_recorder_has_the_size_that_the_program_sets_before_its_group(plain_torch, size):
    source = f"""
        import ctypes
        if {size} is not None:
            os.environ["TORCH_FR_BUFFER_SIZE"] = "{size}"
        start_group()
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False)).get("entries", [])
        assert len(entries) == {3 if size is None else size}
        assert bool(ctypes.CDLL(None).getenv(b"TORCH_FR_BUFFER_SIZE")) == ({size} is not None)
    """
    plain_torch.check(BEGIN + source)
