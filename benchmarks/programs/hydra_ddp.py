"""Takes a few DDP steps under Hydra, which changes the environment and makes a folder before `main` runs."""

import hydra
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

LEARNING_RATE = 0.01


@hydra.main(version_base=None)
def main(config):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for _ in range(config.steps):
        optimizer.zero_grad()
        model(torch.rand(16, 8)).square().mean().backward()
        optimizer.step()
    print(f"result {dist.get_rank()} {model.module.weight.abs().sum().item()};")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
