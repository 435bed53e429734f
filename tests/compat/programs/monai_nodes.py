"""Each of two nodes runs these, with its own NODE_RANK."""

import os
import unittest

import torch
import torch.distributed as dist

from rankrun.compat.monai import DistCall, DistTestCase

on_two_nodes = DistCall(nnodes=2, nproc_per_node=2, master_addr="node1", master_port=29544)


class Nodes(DistTestCase):
    @on_two_nodes
    def test_1_sum(self):
        self.assertEqual(dist.get_rank(), 2 * int(os.environ["NODE_RANK"]) + int(os.environ["LOCAL_RANK"]))
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        self.assertEqual(int(value), 10)

    @on_two_nodes
    def test_2_error(self):
        if dist.get_rank() == 3:
            raise KeyError("no such label")
        dist.barrier()

    @on_two_nodes
    def test_3_skip(self):
        if dist.get_rank() == 0:
            raise unittest.SkipTest("no data here")
        dist.barrier()
