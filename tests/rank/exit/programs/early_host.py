"""Rank 0 ends first. Its peers read until it hangs up, see its file, and then meet at the store."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def produce():
    for peer in (1, 2):
        for _ in range(3):
            dist.send(torch.ones(1), peer)


def consume():
    count = 0
    try:
        while True:
            dist.recv(torch.ones(1), 0)
            count += 1
    except RuntimeError:
        return count


def meet_again(count):
    time.sleep(0.5)  # for rank 0 to be gone, if it does not stay
    total = torch.tensor([count])
    pair = dist.new_group([1, 2], use_local_synchronization=True)
    dist.all_reduce(total, group=pair)
    dist.destroy_process_group(pair)  # or under torchrun its thread may abort the exit
    Path(f"total{os.environ['RANK']}").write_text(str(total.item()))


def main():
    global log
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        log = torch._C.PyTorchFileWriter("log.zip")
        log.write_record("record", "kept", 4)
        return produce()
    count = consume()
    while b"PK\5\6" not in Path("log.zip").read_bytes():  # the end of an archive
        time.sleep(0.05)
    meet_again(count)


if __name__ == "__main__":
    main()
