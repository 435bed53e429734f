"""Which steps of torch's optimizers are heard."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.slow]


@pytest.mark.torch_from((2, 7), "FSDP2 does not run on CPU")
def test_an_iteration_is_one_step_and_shards_of_any_size_have_one_model(plain_torch):
    plain_torch.check(
        """
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from rankrun._observers.insight.shims import optimizers
        from rankrun._observers.insight.steps import STEPS

        class Derived(torch.optim.SGD):
            def step(self):
                super().step()

        def net(width=5):
            return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 1))

        def models_after(model, *optimizers):
            before, models = STEPS.count, [None, None]
            for _ in range(3):
                model(torch.ones(2, 3)).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
            assert STEPS.count - before == 3 and begun == list(range(STEPS.count)), optimizers
            dist.all_gather_object(models, STEPS.model)
            return len(set(models))

        def plain(model):
            return models_after(model, torch.optim.SGD(model.parameters()))

        start_group()
        begun = []
        STEPS.listen()
        optimizers.before_each_step(lambda one: STEPS.is_first(one) and begun.append(STEPS.count))
        STEPS.spare = 1000
        model = net()
        assert plain(model) == 1 and plain(net(5 + RANK)) == 2
        assert models_after(model, *(Derived(layer.parameters()) for layer in model)) == 1
        assert models_after(model, Derived(model.parameters())) == 1
        assert models_after(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)) == 1
        assert plain(fully_shard(net())) == 1
        cpu = torch.device("cpu")
        assert plain(FullyShardedDataParallel(net(), use_orig_params=True, device_id=cpu)) == 1
        """,
        ranks=2,
    )


def test_steps_count_if_compiled_or_of_an_earlier_optimizer_and_a_class_can_still_be_pickled(plain_torch):
    plain_torch.check("""
        import pickle, threading
        import cloudpickle
        from rankrun._observers.insight.shims import optimizers

        class Own(torch.optim.SGD):
            def step(self):
                return "stepped"

        parameters, seen, unpicklable = [torch.ones(1, requires_grad=True)], [], threading.Lock()
        parameters[0].grad = torch.ones(1)
        early = torch.optim.Adam(parameters)
        optimizers.after_each_step(lambda optimizer, _=unpicklable: seen.append(type(optimizer).__name__))
        optimizers.before_each_step(lambda optimizer, _=unpicklable: seen.append("before"))
        early.step()
        torch.compile(torch.optim.SGD(parameters).step, backend="eager")()
        (own := Own(parameters)).step()
        assert seen == ["before", "Adam", "before", "SGD", "before", "Own"], seen
        assert pickle.loads(cloudpickle.dumps(own)).step() == "stepped"
    """)
