"""The entries of torch's flight recorder."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.proof]

READ = """
        import os, sys
        from rankrun._observers.diagnosis.shims import flight_recorder as recorder, gloo
        from rankrun._rank.shims import older_gloo

        older_gloo.modernize()

        def read():
            return recorder.read(gloo.BACKEND, lambda *given: given, stacks=True)

        def pending():
            return [entry for entries in read()[0].values() for entry in entries if entry["pending"]]
"""


def test_a_collective_is_pending_until_its_peer_comes(plain_torch):
    source = """
        start_group()
        dist.new_group()
        dist.all_reduce(torch.ones(1))
        until(lambda: not pending())
        if RANK == 1:
            until(lambda: os.path.exists("read"))
        before = recorder.counters(gloo.BACKEND)
        work = dist.all_reduce(torch.ones(2, 3), async_op=True)
        if RANK == 0:
            [entry], (groups, is_whole) = pending(), read()
            assert (entry["operation"], entry["collective_seq_id"]) == ("all_reduce", 2)
            assert entry["timeout_ms"] == 50_000
            assert (recorder.shape_of(entry), recorder.size_of(entry)) == ("float[2, 3]", "float 6")
            assert any(frame.file.endswith("rank0.py") for frame in recorder.frames_of(entry))
            assert list(groups) == [dist.group.WORLD.group_name] and is_whole
            assert recorder.counters(gloo.BACKEND) != before
            open("read", "x").close()
        work.wait()
        until(lambda: not pending())
    """
    plain_torch.check(READ + source, ranks=2)


def test_reading_stacks_does_not_import_the_compiler(plain_torch):
    source = """
        start_group()
        dist.barrier()
        assert recorder.frames_of(read()[0]["0"][0]) and "torch._inductor" not in sys.modules
        torch._C._distributed_c10d._dump_fr_trace(True, True, False)
        assert "torch._inductor" in sys.modules, "torch no longer does, so the guard can go"
    """
    plain_torch.check(READ + source)


def test_a_destroyed_groups_entries_give_way_to_those_of_the_next_with_its_name(plain_torch):
    source = """
        for count in (3, 1):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            for _ in range(count):
                dist.barrier()
            dist.destroy_process_group()
        assert [entry["collective_seq_id"] for entry in read()[0]["0"]] == [1]
    """
    plain_torch.check(READ + source)
