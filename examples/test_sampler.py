"""The ranks together must see each sample once in an epoch. Run: pytest examples/test_sampler.py"""

import pytest

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.ranks(3, reuse=True)  # these tests share their ranks, and so the dataset


@pytest.fixture(scope="module")
def dataset():
    return list(range(30))


def seen_by_all_ranks(dataset, epoch, world_size):
    sampler = torch.utils.data.DistributedSampler(dataset, shuffle=True)
    sampler.set_epoch(epoch)
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler)
    shares = [None] * world_size
    torch.distributed.all_gather_object(shares, [int(sample) for batch in loader for sample in batch])
    return [sample for share in shares for sample in share]


@pytest.mark.parametrize("epoch", [0, 1])
def test_an_epoch_covers_the_data_once(dataset, epoch, world_size):
    assert sorted(seen_by_all_ranks(dataset, epoch, world_size)) == dataset


def test_epochs_differ_in_order(dataset, world_size):
    assert seen_by_all_ranks(dataset, 0, world_size) != seen_by_all_ranks(dataset, 1, world_size)
