"""Lets one script run on a real GPU if REAL_GPU is set, and else on the stand-in for NCCL.

Each rank counts as a host of its own unless ONE_HOST is set. NCCL then uses sockets, and lets ranks share
a card.
"""

import datetime
import os
import resource

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

if os.environ.get("REAL_GPU"):
    device = torch.device("cuda", rank % torch.cuda.device_count())

    def long_kernel(seconds):
        torch.cuda._sleep(int(seconds * 2e9))  # in cycles, so it is longer on a slower card

    def failing_kernel(true=False):
        torch._assert_async(torch.full((), true, device=device))

else:
    from nccl_stand_in import failing_kernel, long_kernel

    device = torch.device("cpu")


def start():
    """Makes the default group, which has no communicator yet."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not os.environ.get("ONE_HOST"):
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Loading a kernel for the first time would wait for those that run.
        long_kernel(0)
        failing_kernel(true=True)
    dist.init_process_group("nccl")


def join(timeout=None):
    """Starts the group and does one all_reduce. Returns a tensor of one zero. `timeout` holds from then."""
    start()
    loss = torch.zeros(1, device=device)
    dist.all_reduce(loss)
    loss.item()
    if timeout:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout))
    return loss
