"""Which operations of a process group are heard before they begin."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def test_each_is_heard_once_ahead_of_the_groups_own_count_even_from_ddp(plain_torch):
    plain_torch.check(
        """
        from torch.distributed import _functional_collectives as functional
        from rankrun._observers.diagnosis.shims.ddp import may_hold_its_lock
        from rankrun._observers.injection.shims import collectives
        from rankrun._rank.shims import c10d
        import sys

        def begun():
            return sum(c10d.operations_begun().values())

        def heard():
            seen.append(begun())
            is_locked.append(may_hold_its_lock(sys._getframe()))

        seen, is_locked = [], []
        collectives.before_each_collective(heard)
        start_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        is_locked.clear()
        for _ in range(3):  # the second forward has the ranks agree on new buckets
            model(torch.ones(2) * RANK).sum().backward()
        assert is_locked == [True] * 5 and model.module.weight.grad.tolist() == [[1.5, 1.5]] * 2

        value, names = torch.tensor([RANK]), [None, None]
        dist.all_reduce(value, dist.ReduceOp.MAX, dist.new_group(), async_op=True).wait()
        dist.all_gather_object(names, f"rank {RANK}")
        assert (value.item(), names) == (1, ["rank 0", "rank 1"])
        assert functional.all_reduce(value, "sum", dist.group.WORLD).tolist() == [2]
        if c10d.torch_version() >= (2, 13):  # an older one may have no kernel for it
            dist.all_reduce(torch.ones(1, device="meta"))
        dist.send(value, 0) if RANK else dist.recv(value)
        with torch.inference_mode():
            dist.barrier()
        assert seen == list(range(begun())) and len(seen) > 10, seen
        """,
        ranks=2,
    )
