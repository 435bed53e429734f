"""DDP on any number of ranks must give the gradients of one process. Run: pytest examples/test_ddp.py"""

import copy

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.ranks(1, 2, 4)
def test_gradients_equal_those_of_one_process(rank, world_size):
    device = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
    torch.manual_seed(0)  # the same model and batch on every rank
    alone = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(device)
    inputs, targets = torch.randn(32, 8).to(device), torch.randn(32, 1).to(device)
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))

    torch.nn.functional.mse_loss(alone(inputs), targets).backward()
    mine = slice(rank, None, world_size)
    torch.nn.functional.mse_loss(shared(inputs[mine]), targets[mine]).backward()

    for expected, actual in zip(alone.parameters(), shared.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
