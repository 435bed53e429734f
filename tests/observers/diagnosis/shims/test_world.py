"""The moments at which the default group comes and goes."""

import pytest

pytestmark = pytest.mark.torch


def test_it_tells_of_the_default_group_alone_and_knows_its_backend_by_then(plain_torch):
    plain_torch.check("""
        from rankrun._observers.diagnosis.shims import world
        from rankrun._rank.shims import c10d

        heard = []
        world.on_change(lambda exists: heard.append(exists and c10d.uses("gloo") and dist.get_world_size()))
        start_group()
        dist.destroy_process_group(dist.new_group())
        dist.destroy_process_group()
        assert heard == [1, False], heard
    """)
