"""When torch calls the functions that are wrapped, and what their callers' variables are."""

import pytest

pytestmark = pytest.mark.torch


def test_only_an_outermost_backward_pass_is_heard(plain_torch):
    plain_torch.check("""
        from rankrun._observers.insight.shims import spies

        seen, x = [], torch.ones(2, requires_grad=True)
        spies.on_backward(seen.append)
        torch.autograd.grad(x.sum(), x)
        x.register_hook(lambda _: torch.ones(1, requires_grad=True).backward())
        (loss := x.sum()).backward()
        assert len(seen) == 1 and seen[0] is loss
    """)


def test_a_model_is_heard_once_and_its_inputs_where_it_reduces(plain_torch):
    plain_torch.check("""
        import copy
        from rankrun._observers.insight.shims import spies

        start_group()
        made, given = [], []
        spies.on_ddp(made.append, lambda model, inputs: given.append((model, *inputs)))
        model, x = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), torch.ones(1)
        copy.deepcopy(model)
        with torch.no_grad():
            model(x)
        for call in (lambda: model(x), lambda: model(input=x)):
            call().backward()
        assert made == [model] and given == [(model, x)] * 2
    """)


def test_a_loader_tells_its_indices_batches_and_epochs(plain_torch):
    plain_torch.check("""
        from rankrun._observers.insight.shims import spies

        events = []
        spies.on_loader(
            lambda iterator: events.append(spies.sources_of(iterator)),
            lambda iterator, indices: events.append(indices),
            lambda iterator, batch: events.append(batch.tolist()),
            lambda iterator: events.append("end"),
        )
        loader = torch.utils.data.DataLoader([5, 6, 7], 2, num_workers=1, persistent_workers=True)
        began = loader.dataset, loader.batch_sampler
        list(loader)
        assert events == [began, began, [0, 1], [2], "end", [5, 6], "end", [7]], events
        events.clear()
        spies.GATE.is_open = False
        list(loader)
        assert events == [began, "end", "end"], events
        del loader
    """)
