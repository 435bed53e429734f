"""The entries of torch's flight recorder."""

import pytest

pytestmark = pytest.mark.torch


def test_a_collective_is_pending_until_its_peer_comes(plain_torch):
    plain_torch.skip_before((2, 13), "torch 2.6 has no flight recorder for gloo")
    source = """
        import os
        from rankrun._observers.diagnosis.messages import Wait
        from rankrun._observers.diagnosis.shims.flight_recorder import read

        start_group()
        name, idle = dist.group.WORLD.group_name, dist.new_group().group_name
        dist.all_reduce(torch.ones(1))
        until(lambda: not read().pending)
        if RANK == 1:
            until(lambda: os.path.exists("read"))
        work = dist.all_reduce(torch.ones(2, 3), async_op=True)
        if RANK == 0:
            pending = [Wait("all_reduce", name, [[0, 2, 1]], 2, None, "float[2, 3]")]
            assert read() == (pending, {name: 2, idle: 0}, 50), read()
            open("read", "x").close()
        work.wait()
        until(lambda: not read().pending)
    """
    plain_torch.check(source, ranks=2)
