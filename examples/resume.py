"""Training that survives a crash, a lost node or a time limit, and ends with the same weights.

rankrun -n 4 --max-restarts 3 examples/resume.py --checkpoint run.pt
rankrun submit --nodes 2 --time 60 examples/resume.py --checkpoint run.pt
"""

import argparse
import hashlib
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankrun


def save(state, path):
    """A crash at any moment leaves either the old checkpoint or the new one."""
    with open(f"{path}.part", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.part", path)


def batch(step, place):
    """Depends on the step alone, so that there is no position in the data to save."""
    generator = torch.Generator().manual_seed(step * place.world_size + place.rank)
    inputs = torch.rand(64, 2, generator=generator) * 2 - 1
    return inputs, torch.sin(3 * inputs[:, :1]) * inputs[:, 1:]


def main():
    parser = argparse.ArgumentParser(description="Train, from the checkpoint if there is one.")
    parser.add_argument("--checkpoint", required=True, help="a file that every node can reach")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()

    place = rankrun.init("gloo")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    done = 0
    if os.path.exists(args.checkpoint):
        state = torch.load(args.checkpoint)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    # Else DDP regroups the gradients after its first step, and a resumed run adds them in another order.
    model = DistributedDataParallel(network, find_unused_parameters=True)
    if place.rank == 0:
        print(f"starting after step {done}")

    for step in range(done + 1, args.steps + 1):
        inputs, targets = batch(step, place)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        stop = rankrun.preempted()  # true at the same step on every rank
        if place.rank == 0 and (stop or step % args.save_every == 0):
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, args.checkpoint)
            print(f"saved step {step}")
        if stop:
            return

    if place.rank == 0:
        weights = [parameter.tolist() for parameter in network.parameters()]
        print(f"final weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
