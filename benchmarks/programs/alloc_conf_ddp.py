"""Takes a few DDP steps, after setting a variable before torch is imported, as many LLM scripts do."""

import os

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

LEARNING_RATE = 0.01


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.rand(16, 8)).square().mean().backward()
        optimizer.step()
    print(f"result {dist.get_rank()} {model.module.weight.abs().sum().item()};")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
