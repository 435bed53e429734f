"""Users' mistakes, for three ranks on gloo, run as `mistakes.py NAME`. Tests find lines by comments."""

import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, has_image=True):
        return self.text(x) + (self.image(x) if has_image else 0)


def step(model, **options):
    loss = model(torch.randn(4, 8), **options).sum()
    loss.backward()  # backward
    return loss.detach()


def start_a_logger():
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()


def longer_rows(rank):
    for number in range(5):
        rows = torch.zeros(4, 40 if (rank, number) == (1, 3) else 32, dtype=torch.long)
        dist.all_gather([torch.empty_like(rows) for _ in range(3)], rows)  # rows


def longer_rows_at_the_end(rank):
    """The root's own part goes well, and it finishes."""
    dist.broadcast(torch.zeros(40 if rank == 1 else 32), 1)  # last rows


def another_type(rank):
    share = torch.zeros(64, dtype=torch.float64 if rank == 1 else torch.float32)
    dist.scatter(share, [share.clone() for _ in range(3)] if rank == 1 else None, 1)  # shares
    dist.barrier()


def too_large_a_share(rank):
    share = torch.zeros(9 if rank == 1 else 8)
    dist.gather(share, [share.clone() for _ in range(3)] if rank == 0 else None, 0)  # large share
    dist.barrier()


def fewer_batches(rank, end=lambda loss: dist.all_reduce(loss)):  # metric
    model = DistributedDataParallel(TwoHeads())
    for _epoch in range(2):
        for _ in range(4 if rank == 1 else 5):
            loss = step(model)
        end(loss)


def fewer_batches_then_barrier(rank):
    start_a_logger()
    fewer_batches(rank, lambda _: dist.barrier())  # epoch's barrier


def fewer_batches_before_a_common_branch(rank, local_rank=0):
    def report(loss):
        if local_rank != -1:
            dist.all_reduce(loss)  # common branch

    fewer_batches(rank, report)


def fewer_batches_at_the_end(rank):
    model = DistributedDataParallel(TwoHeads())
    for _ in range(4 if rank == 1 else 5):
        step(model)
    dist.destroy_process_group()


def unused_parameters(rank):
    model = DistributedDataParallel(TwoHeads())
    for number in range(6):
        dist.all_reduce(step(model, has_image=(rank, number) != (1, 3)))  # loss


def barrier_on_one(rank):
    start_a_logger()
    is_first = rank == 0
    if is_first:
        dist.barrier()  # first's barrier
    dist.all_reduce(torch.ones(1))


def train(after_epoch):
    model = DistributedDataParallel(TwoHeads())
    for epoch in range(3):
        for _ in range(3):
            step(model)
        after_epoch(epoch)


def barrier_in_a_save(rank):
    def save(epoch, gpu=rank):
        if gpu == 0 and epoch % 2 == 1:
            dist.barrier()  # save's barrier

    train(save)


def barrier_if_best(rank):
    def keep_the_best(epoch, loss=(2, 0, 2)[rank], best=1):
        if loss < best:
            dist.barrier()  # best's barrier

    train(keep_the_best)


def barrier_behind_a_return(rank):
    def save(epoch):
        if rank:
            return
        dist.barrier()

    train(save)


def barrier_that_passes(rank):
    if rank == 0:
        dist.barrier()
    dist.barrier()  # usual barrier
    dist.all_reduce(torch.ones(1))


def leaves_its_pair(rank):
    pair = dist.new_group([0, 1])
    dist.barrier()
    if rank < 2:
        for _ in range(2 - rank):
            dist.all_reduce(torch.ones(1), group=pair)


def one_round_more(rank):
    for _ in range(2 + rank % 2):
        dist.all_reduce(torch.ones(1))  # round


def skips_a_gather(rank):
    dist.barrier()
    if rank != 2:
        dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank == 0 else None)


def skips_a_gather_and_destroys(rank):
    skips_a_gather(rank)
    dist.destroy_process_group()


def destroys_and_runs_on(rank, seconds=90, skip=skips_a_gather):
    skip(rank)
    time.sleep(rank == 2)  # rank 1, which has done its part, finishes first
    dist.destroy_process_group()
    time.sleep(seconds * (rank == 2))


def destroys_and_finishes_last(rank):
    destroys_and_runs_on(rank, 1)


def destroys_before_a_barrier(rank):
    destroys_and_runs_on(rank, skip=lambda rank: rank == 2 or dist.barrier())


def forward_on_one_at_the_end(rank):
    forward_on_one(rank, end=dist.destroy_process_group)


def forward_on_one(rank, end=dist.barrier):
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)))
    for _ in range(3):
        step(model)
    if rank == 0:
        model.eval()(torch.randn(4, 8))  # evaluation
    end()


def sharded_save_on_one(rank):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(TwoHeads())
    if dist.get_rank() == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # save
    dist.barrier()


def more_buffers(rank):
    model = TwoHeads()
    model.register_buffer("weights", torch.ones(3 if rank == 1 else 50, dtype=torch.long))
    step(DistributedDataParallel(model))  # buffers


def more_layers(rank):
    layers = [torch.nn.Linear(8, 8) for _ in range(3 if rank == 1 else 2)]
    step(DistributedDataParallel(torch.nn.Sequential(*layers)))  # layers


def more_classes(rank):
    step(DistributedDataParallel(torch.nn.Linear(8, 11 if rank == 0 else 10)))  # classes


def wider_on_the_last(rank):
    """Rank 1 gets through the constructor."""
    step(DistributedDataParallel(torch.nn.Linear(8, 2 if rank == 2 else 1)))  # width


def all_send_first(rank):
    dist.send(torch.ones(8), (rank + 1) % 3)
    dist.recv(torch.ones(8), (rank - 1) % 3)


def fewer_micro_batches(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(torch.nn.Linear(8, 8), rank, 3, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2 if rank == 1 else 4, loss_fn=torch.nn.functional.mse_loss)
    inputs = [torch.randn(8, 8)] * (rank == 0)
    schedule.step(*inputs, target=torch.randn(8, 8) if rank == 2 else None)


def no_known_mistake(rank):
    (dist.all_reduce, lambda _: dist.barrier(), dist.all_reduce)[rank](torch.ones(1))


def fails_then(rank, clean_up):
    try:
        for number in range(6):
            if (rank, number) == (1, 3):
                raise ValueError("label 12 is out of range")  # label
            dist.all_reduce(torch.ones(8))
    finally:
        clean_up()
        dist.destroy_process_group()


def barrier_in_finally(rank):
    fails_then(rank, dist.barrier)


def count_in_finally(rank):
    fails_then(rank, lambda: dist.all_reduce(torch.zeros(1)))


def other_group_in_finally(rank):
    group = dist.new_group()
    fails_then(rank, lambda: dist.barrier(group))


def barrier_in_except(rank):
    try:
        if rank == 1:
            raise ValueError("label 12 is out of range")  # caught label
    except ValueError:
        dist.barrier()
    dist.all_reduce(torch.ones(8))


def all_within_an_except(rank):
    try:
        raise ImportError("no apex")
    except ImportError:
        no_known_mistake(rank)


def exits_while_the_others_clean_up_differently(rank):
    dist.barrier()
    if rank == 1:
        sys.exit(3)
    try:
        dist.barrier()
    finally:
        dist.all_reduce(torch.ones(rank + 1))


def short_time_out(rank):
    group = dist.new_group(timeout=timedelta(seconds=4))
    dist.barrier(group) if rank == 1 else dist.all_reduce(torch.ones(1), group=group)  # hasty


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.get_rank())
