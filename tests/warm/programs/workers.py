"""Loads data in worker processes of every kind, after work on several threads."""

import json
import os

import torch
from torch.utils.data import DataLoader, Dataset


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index**2, int(os.environ.get("RANK", 0))])


if __name__ == "__main__":
    loaded = {}
    for method in ("fork", "spawn"):
        loader = DataLoader(Squares(), batch_size=4, num_workers=1, multiprocessing_context=method)
        loaded[method] = [batch.tolist() for batch in loader]
    torch.set_num_threads(2)
    loaded["threads"] = (torch.ones(500, 500) @ torch.ones(500, 500)).exp2().isinf().sum().item()
    # Left running, for the exit to clear up.
    lasting = iter(
        DataLoader(Squares(), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    )
    next(lasting)
    print(json.dumps(loaded))
