"""A DDP loop whose lines take the time that its argument says. It ends after `seconds`, or at a file `stop`.

Each line that can be slow ends in its name. A sleep stands for a disk or a GPU, and the rest use a core.
"""

import json
import os
import random
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

job = SimpleNamespace(**json.loads(sys.argv[1]))
torch.multiprocessing.set_start_method("fork")  # any other would run this script again in each worker
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
chance, square, kept = random.Random(job.seed * 100 + rank), torch.ones(96, 96), []
began = time.monotonic()


def cost(line):
    seconds = job.costs.get(line, 0) * chance.uniform(1 - job.jitter, 1 + job.jitter)
    is_on = job.scene != "on_and_off" or (time.monotonic() - began) % 6 < 2
    return seconds + job.extra * (rank in job.slow and line == job.line and is_on)


def until(line):
    return time.thread_time() + cost(line)


class Data(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(cost("read") / 2)  # read
        return torch.randn(8)


class Net(torch.nn.Linear):
    def forward(self, batch):
        end = until("layer")
        while time.thread_time() < end: square @ square  # fmt: skip  # noqa: E701  # layer
        return super().forward(batch)


def chores(step):
    if job.scene == "evaluation" and step % job.every == 1 and rank == job.chosen:
        with torch.no_grad():
            for _ in range(job.every):
                model.module(torch.ones(2, 8))
                time.sleep(usual / 2)
    if job.scene == "checkpoint" and step % job.every == 1 and rank == 0:
        time.sleep(usual * job.every / 2)
    if job.scene == "one_pause" and step == 3 * job.every and rank == job.chosen:
        time.sleep(job.seconds / 3)
    if job.scene == "unrelated":
        time.sleep(usual * rank)
    if job.scene == "pipeline":
        if rank:
            dist.irecv(torch.ones(1), rank - 1).wait()
        time.sleep(usual * (rank == job.chosen))
        if rank < size - 1:
            dist.isend(torch.ones(1), rank + 1).wait()
    if job.scene == "leak":
        kept.append(torch.ones(int(usual * 4e6)))


usual = sum(job.costs.values())
alone = job.scene in ("unrelated", "pipeline")
model = Net(8, 1 + rank * (job.scene == "unrelated"))
model = model if alone else DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step, batch in enumerate(DataLoader(Data(), batch_size=2, num_workers=job.workers)):
    if step == 0:
        began = time.monotonic()
        print("training", flush=True)
    time.sleep(cost("copy"))  # copy
    end = until("augment")
    while time.thread_time() < end: sum(range(200))  # fmt: skip  # noqa: E701  # augment
    loss = model(batch).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(cost("log"))  # log
    chores(step)
    if alone or step % 8 == 0:
        over = torch.tensor(time.monotonic() > began + job.seconds or os.path.exists("stop"))
        dist.all_reduce(over)
        if over:
            break
print("done")
dist.destroy_process_group()
