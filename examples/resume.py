"""Training that survives a crash, a lost node or a time limit, and ends with the same weights.

rankrun -n 4 --max-restarts 3 examples/resume.py --checkpoint run.pt
rankrun submit --nodes 2 --time 60 examples/resume.py --checkpoint run.pt

test_resume.py proves it. To see it recover, add --inject kill:rank=1,step=120 to the first command.
"""

import argparse
import hashlib
import itertools
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankrun


def save(state, path):
    """A crash at any moment leaves either the old checkpoint or the new one."""
    with open(f"{path}.part", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.part", path)


def batches(position):
    """Yields this rank's batches from that position on, and moves it along."""
    inputs = torch.rand(2048, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1
    data = TensorDataset(inputs, torch.sin(3 * inputs[:, :1]) * inputs[:, 1:])
    sampler = DistributedSampler(data)
    while True:
        sampler.set_epoch(position["epoch"])
        for batch in itertools.islice(DataLoader(data, 32, sampler=sampler), position["batch"], None):
            position["batch"] += 1
            yield batch
        position.update(epoch=position["epoch"] + 1, batch=0)


def train(checkpoint, steps, save_every):
    """Trains, from the checkpoint if there is one. Returns the network, or None if it was preempted."""
    is_first = torch.distributed.get_rank() == 0
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    done, position = 0, {"epoch": 0, "batch": 0}
    if os.path.exists(checkpoint):
        state = torch.load(checkpoint)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        position = state["sampler"]
        done = state["step"]
    # Else DDP regroups the gradients after its first step, and a resumed run adds them in another order.
    model = DistributedDataParallel(network, find_unused_parameters=True)
    if is_first:
        print(f"starting after step {done}")

    for step, (inputs, targets) in zip(range(done + 1, steps + 1), batches(position), strict=False):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        stop = rankrun.preempted()  # true at the same step on every rank
        if is_first and (stop or step % save_every == 0):
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "sampler": position, "step": step}, checkpoint)
            print(f"saved step {step}")
        if stop:
            return None
    return network


def main():
    parser = argparse.ArgumentParser(description="Train, from the checkpoint if there is one.")
    parser.add_argument("--checkpoint", required=True, help="a file that every node can reach")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()

    place = rankrun.init("gloo")
    network = train(args.checkpoint, args.steps, args.save_every)
    if network is not None and place.rank == 0:
        weights = [parameter.tolist() for parameter in network.parameters()]
        print(f"final weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
