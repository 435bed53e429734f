"""Tests of MONAI's own distributed code, on the adapter's decorators."""

import multiprocessing

import torch
import torch.distributed as dist
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, DistributedSampler
from monai.metrics import CumulativeAverage, DiceMetric
from monai.transforms import Compose, ScaleIntensity

from rankrun.compat.monai import DistCall, DistTestCase, TimedCall


def dataset(cache):
    images = [torch.arange(4.0).reshape(1, 2, 2) ** power for power in (1, 2, 3, 4)]
    return CacheDataset(images, Compose([ScaleIntensity()]), runtime_cache=cache, progress=False)


def read_share(data):
    return list(DataLoader(data, sampler=DistributedSampler(data, shuffle=False)))


@TimedCall(seconds=100)
def parse(**keys):
    return len(ConfigParser({"it": {"_target_": "Compose", "transforms": [], **keys}}).it)


class Distributed(DistTestCase):
    @DistCall(nproc_per_node=2)
    def test_metrics_gather_uneven_shares(self):
        dice, average = DiceMetric(), CumulativeAverage()
        truth = torch.ones(1, 1, 2, 2)
        for prediction in [truth] if dist.get_rank() == 0 else [truth, truth * 0, truth * 0]:
            average.append(dice(prediction, truth).mean())
        self.assertEqual((dice.aggregate().item(), average.aggregate()), (0.5, 0.5))

    @DistCall(nproc_per_node=2)
    def test_a_cache_of_rank_0s(self):
        manager = multiprocessing.Manager() if dist.get_rank() == 0 else None
        box = [manager.list([None] * 4) if manager else None]
        dist.broadcast_object_list(box)
        data = dataset(box[0])
        dist.barrier()
        self.assertEqual(len(read_share(data)), 2)
        dist.barrier()
        self.assertEqual([float(image.max()) for image in box[0]], [1] * 4)
        dist.barrier()

    def test_a_cache_of_the_callers(self):
        with multiprocessing.Manager() as manager:
            cache = manager.list([None] * 4)
            DistCall(nproc_per_node=2)(read_share)(dataset(cache))
            self.assertEqual([image is None for image in cache], [False] * 4)

    def test_a_bundles_debugger_quits(self):
        self.assertEqual(parse(), 0)
        with self.assertRaisesRegex(RuntimeError, "bdb.BdbQuit"):
            parse(_debug_=True)
