"""What DistributedDataParallel, FSDP and DTensor keep about a model."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def test_what_lets_replicas_part_and_what_is_sharded(plain_torch):
    plain_torch.check(
        """
        from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.nn.parallel import DistributedDataParallel as DDP
        from rankrun._observers.insight.shims import parallel

        def net():
            return torch.nn.Linear(2, 2)

        start_group()
        DDP._set_params_and_buffers_to_ignore_for_model(inner := net(), ["bias", ".bias"])
        assert list(parallel.replicated(DDP(inner))) == ["weight"]
        for hook, may_part in (default_hooks.fp16_compress_hook, False), (debugging_hooks.noop_hook, True):
            (model := DDP(net())).register_comm_hook(None, hook)
            assert parallel.may_part(model) == may_part
        with (model := DDP(net())).join():
            assert parallel.may_part(model)

        seen, model = [], DDP(net())
        parallel.on_gradient(model.module.bias, lambda gradient: seen.append(gradient.tolist()))
        (model(torch.ones(2)).sum() * RANK).backward()
        assert seen == [[RANK, RANK]] and not parallel.has_stepped_alone(model)
        with model.no_sync():
            model(torch.ones(2))
        assert parallel.has_stepped_alone(model)

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        first = FullyShardedDataParallel(net(), device_id=torch.device("cpu"))
        models = [first, fully_shard(net(), mesh=mesh), parallelize_module(net(), mesh, ColwiseParallel())]
        assert [parallel.is_fully_sharded(list(one.parameters())) for one in models] == [True, True, False]
        assert parallel.own_part(models[2].weight).shape == (1, 2)
        """,
        ranks=2,
    )
