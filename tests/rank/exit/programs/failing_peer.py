"""Rank 1 fails. Rank 0 meets that in a collective, and rank 2 only as a signal. Both save."""

import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def save(*_):
    with open("on_signal", "w") as file:
        for letter in "kept":
            time.sleep(0.3)
            print(letter, end="", file=file, flush=True)
    sys.exit(0)


def main():
    dist.init_process_group("gloo")
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    if rank == 2:
        signal.signal(signal.SIGTERM, save)
    dist.barrier()
    if rank == 2:
        time.sleep(600)
    try:
        for step in range(10):
            if (rank, step) == (1, 5):
                raise ValueError("a bad batch")
            dist.all_reduce(torch.ones(1), group=pair)
    finally:
        Path(f"finally{rank}").write_text("kept")


if __name__ == "__main__":
    main()
