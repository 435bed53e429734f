"""Trains a model that is sharded over the ranks, saves a distributed checkpoint, and loads it again.

rankrun -n 2 examples/fsdp_checkpoint.py /tmp/checkpoint
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for the checkpoint; every rank must reach it")
    folder = parser.parse_args().folder
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (world_size,))

    torch.manual_seed(0)
    data = torch.randn(10, world_size, 16, 8)  # step, rank, sample, feature
    sharded = train(fully_shard(make_model(seed=1), mesh=mesh), data[:, rank])
    dcp.save(sharded.state_dict(), checkpoint_id=folder)

    restored = fully_shard(make_model(seed=2), mesh=mesh).state_dict()
    dcp.load(restored, checkpoint_id=folder)
    whole = {name: shard.full_tensor() for name, shard in restored.items()}

    # One process that sees all the data must arrive at the same weights.
    torch.testing.assert_close(whole, train(make_model(seed=1), data).state_dict())
    if rank == 0:
        print(f"result on {mesh.size()} ranks: norm {whole['0.weight'].norm():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
