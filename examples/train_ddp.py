"""Fits a small network with DistributedDataParallel. It knows nothing of its launcher.

rankrun -n 4 examples/train_ddp.py --steps 200
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def make_batch(generator, device):
    inputs = torch.rand(64, 2, generator=generator) * 2 - 1
    targets = torch.sin(3 * inputs[:, :1]) * inputs[:, 1:]
    return inputs.to(device), targets.to(device)


def main():
    parser = argparse.ArgumentParser(description="Train a small network on every rank's own batches.")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    generator = torch.Generator().manual_seed(rank)

    for step in range(1, args.steps + 1):
        inputs, targets = make_batch(generator, device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()  # averages the gradients over all ranks
        optimizer.step()
        if step % 20 == 0 or step in (1, args.steps):
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:4}  loss {total.item() / world_size:.4f}")

    if rank == 0:
        print(f"trained on {world_size} ranks")
    dist.barrier()  # under torchrun, a rank that exits straight after an all_reduce may abort
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
