"""Each question about process groups still goes through torch's `_world`."""

import pytest

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    "call",
    [
        "dist.is_initialized()",
        "dist.get_rank()",
        "dist.get_world_size()",
        "dist.group.WORLD",
        "dist.barrier()",
        "dist.all_reduce(torch.ones(1))",
        "dist.new_group([0])",
        "torch.utils.data.DistributedSampler(range(4))",
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))",
    ],
)
def test_a_use_of_the_group_is_noticed_before_it_has_an_answer(plain_torch, call):
    code = f"""
        import os
        from rankrun._warm.shims import absent_group
        absent_group.on_use(lambda: os._exit(7))
        {call}
    """
    plain_torch.check(code, status=7)


def test_work_without_a_group_goes_on(plain_torch):
    plain_torch.check("""
        import os
        from rankrun._warm.shims import absent_group
        absent_group.on_use(lambda: os._exit(7))
        assert dist.is_available()
        torch.nn.Linear(2, 1)(torch.ones(2)).backward()
    """)
