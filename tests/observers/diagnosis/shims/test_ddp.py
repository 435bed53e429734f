"""What DDP's Reducer tells of the gradients that it waits for."""

import pytest

pytestmark = pytest.mark.torch


def test_parameters_without_gradients_are_named(plain_torch):
    plain_torch.check("""
        from rankrun._observers.diagnosis.shims import ddp
        from rankrun._rank.shims.reducer import outlive_reducers

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.frozen, self.text, self.image = (torch.nn.Linear(2, 2) for _ in range(3))
                self.frozen.requires_grad_(False)

            def forward(self, x, has_image):
                return self.text(x) + (self.image(x) if has_image else 0)

        outlive_reducers()
        start_group()
        model = torch.nn.parallel.DistributedDataParallel(Net())
        model(torch.ones(2), True).sum().backward()
        loss = model(torch.ones(2), False).sum()
        assert ddp.unused_parameters() is None
        loss.backward()
        assert ddp.unused_parameters() == ["image.weight", "image.bias"]
    """)


def test_the_model_of_a_constructor_that_has_failed(plain_torch):
    source = """
        import traceback
        from rankrun._observers.diagnosis.shims import ddp

        start_group()
        try:
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3, bias=bool(RANK)))
        except RuntimeError as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        size = "9 parameters in 2 tensors" if RANK else "6 parameters in 1 tensors"
        assert ddp.being_wrapped(frames)[1:] == (dist.group.WORLD, size)
        assert frames[-1].f_code.co_name == ddp.CHECK
    """
    plain_torch.check(source, ranks=2)
