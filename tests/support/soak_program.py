"""The program of support/soak_collectives.py's jobs. Its one argument is a job, as JSON.

In a scene every rank does something lawful, and `hold()` keeps one of them back where that looks worst.
"""

import contextlib
import ctypes
import json
import logging
import logging.handlers
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

job = SimpleNamespace(**json.loads(sys.argv[1]))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_odd, after_odd = rank == job.odd, (job.odd + 1) % size
kept = []  # freeing a DDP model while gloo's threads are at work is another subject


def pause(seconds):
    if job.pause == "native":
        ctypes.CDLL(None).usleep(int(seconds * 1e6))
    elif job.pause == "native-with-gil":
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    elif job.pause == "child":
        subprocess.run(["sleep", str(seconds)], check=True)
    elif job.pause == "slow-disk":
        with subprocess.Popen(
            ["sh", "-c", f"sleep {seconds}; cat >/dev/null"], stdin=subprocess.PIPE
        ) as disk:
            disk.stdin.write(bytes(1 << 20))
    elif job.pause == "timer":
        woken = threading.Event()
        threading.Timer(seconds, woken.set).start()
        woken.wait()
    elif job.pause == "pool":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(time.sleep, seconds).result()
    elif job.pause == "loop":
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            torch.ones(32, 32).sum()
            time.sleep(0.02)
    else:
        time.sleep(seconds)


def start_bystander():
    """Starts a thread that never takes part."""
    if job.bystander == "sleeper":
        threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
    elif job.bystander == "logger":
        records, logger = queue.Queue(), logging.getLogger("train")
        logger.addHandler(logging.handlers.QueueHandler(records))
        logging.handlers.QueueListener(records, logging.NullHandler()).start()

        def beat():
            while True:
                logger.warning("alive")
                time.sleep(0.5)

        threading.Thread(target=beat, daemon=True).start()


def count(group=None):
    total = torch.ones(4)
    dist.all_reduce(total, group=group)
    assert total[0] == dist.get_world_size(group)


def evaluation(hold):
    hold()
    dist.broadcast(torch.ones(1), job.odd) if job.variant % 2 else dist.barrier()


def save(hold):
    dist.gather_object({"shard": [rank] * (1 + 50 * rank)}, [None] * size if is_odd else None, job.odd)
    hold()
    dist.barrier()


def compiles(hold):
    hold(1 if is_odd else (0.3, 0.9)[job.variant % 2])
    count()


def pipeline(hold):
    data = torch.ones(8)
    for source, target in [(rank - 1, rank + 1), (rank + 1, rank - 1)]:
        if 0 <= source < size:
            dist.recv(data, None if job.variant % 2 else source)
        hold(is_odd and (source < rank) == (job.variant < 3))
        if 0 <= target < size:
            dist.send(data, target)


def ring(hold):
    """Neighbours exchange tensors of a size of their own."""
    left = (rank - 1) % size
    sending = dist.P2POp(dist.isend, torch.ones(1 + rank), (rank + 1) % size)
    receiving = dist.P2POp(dist.irecv, torch.empty(1 + left), left)
    hold()
    for request in dist.batch_isend_irecv([sending, receiving]):
        request.wait()


def schedule(hold):
    layer, calls = torch.nn.Linear(8, 8), []
    layer.register_forward_hook(lambda *_: calls.append(hold(is_odd and len(calls) == 2)))
    stage = PipelineStage(layer, rank, size, torch.device("cpu"))
    kind = (ScheduleGPipe, Schedule1F1B)[job.variant % 2]
    inputs, target = [torch.randn(12, 8)] * (rank == 0), torch.randn(12, 8) if rank == size - 1 else None
    kind(stage, 6, loss_fn=torch.nn.functional.mse_loss).step(*inputs, target=target)


def halves(hold):
    """Each half has other operations, and another number of them, before all meet again."""
    group = [dist.new_group(list(range(half, size, 2))) for half in (0, 1)][rank % 2]
    for step in range(2 + 3 * (rank % 2)):
        hold(is_odd and step == 1)
        count(group) if rank % 2 else dist.broadcast(torch.ones(3, dtype=torch.int64), 0, group)
    dist.barrier()


def chain(hold):
    """Groups of two overlap, so each rank waits in another one."""
    groups = [dist.new_group([first, first + 1]) for first in range(size - 1)]
    hold()
    for group in groups[max(rank - 1, 0) : rank + 1]:
        count(group)


def late_group(hold):
    hold()
    group = dist.new_group(sorted({job.odd, after_odd}))
    if rank in (job.odd, after_odd):
        count(group)


def uneven_gather(hold):
    """Only the root has a list, and objects have any size."""
    root = job.variant % size
    hold(is_odd and job.variant % 2)
    dist.gather(torch.ones(3), [torch.empty(3) for _ in range(size)] if rank == root else None, root)
    hold(is_odd and not job.variant % 2)
    dist.all_gather_object([None] * size, "x" * 100 * rank)


def uneven_scatter(hold):
    root = job.variant % size
    hold(is_odd and job.variant % 2)
    dist.scatter(torch.empty(3), [torch.ones(3) for _ in range(size)] if rank == root else None, root)
    hold(is_odd and not job.variant % 2)
    dist.scatter_object_list([None], ["x" * 100 * one for one in range(size)] if rank == root else None, root)


def uneven_all_to_all(hold):
    sent = [(2 * rank + other + job.variant) % 4 + rank for other in range(size)]
    received = [(2 * other + rank + job.variant) % 4 + other for other in range(size)]
    hold()
    dist.all_to_all_single(torch.empty(sum(received), 2), torch.ones(sum(sent), 2), received, sent)


def sparse_sum(hold):
    entries = torch.sparse_coo_tensor([range(1 + rank)], torch.ones(1 + rank), [8], check_invariants=True)
    hold()
    dist.all_reduce(entries)


def reshaped(hold):
    """Backends see only the elements, so a program whose ranks lay them out differently works."""
    data = torch.ones((12,) if rank == after_odd else (3, 4))
    hold()
    dist.all_reduce(data) if job.variant % 2 else dist.broadcast(data, job.odd)


def ddp_join(hold):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    kept.append(model := DistributedDataParallel(layers, find_unused_parameters=job.variant % 2 == 1))
    with model.join():
        for batch in range(5 if is_odd else 1 + (rank + job.variant) % 5):
            hold(is_odd and batch == 4 and job.variant < 3)
            loss = model(torch.randn(2 + rank, 4)).sum()
            hold(is_odd and batch == 4 and job.variant >= 3)
            loss.backward()


def accumulation(hold):
    kept.append(model := DistributedDataParallel(torch.nn.Linear(4, 4)))
    with model.no_sync():
        for _ in range(1 + rank):
            model(torch.randn(2, 4)).sum().backward()
    hold()
    model(torch.randn(2, 4)).sum().backward()


def late_wait(hold):
    """The others are several collectives ahead, and wait for the last one first."""
    hold(is_odd and job.variant % 2)
    works = [dist.all_reduce(torch.ones(1 + step), async_op=True) for step in range(4)]
    hold(is_odd and not job.variant % 2)
    for work in reversed(works):
        work.wait()


def crossed_groups(hold):
    """Without waiting in between, ranks may use two groups in any order."""
    groups, works = [dist.new_group(), dist.new_group()], []
    for place in (0, 1) if is_odd else (1, 0):
        works.append(dist.all_reduce(torch.ones(2 + place), group=groups[place], async_op=True))
        hold(is_odd and len(works) == 1)
    for work in works:
        work.wait()


def second_thread(hold):
    """Every main thread waits for another rank's, and only the odd rank's second thread can free them."""
    group = dist.new_group()
    if is_odd:
        thread = threading.Thread(target=lambda: (hold(), count(group)), daemon=job.variant % 2 == 1)
        thread.start()
        dist.barrier()
        thread.join()
    else:
        count(group)
        dist.barrier()


def background_save(hold):
    """Each rank has a thread with a group of its own, while the main threads go on."""
    group = dist.new_group()
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(lambda: (hold(), dist.barrier(group)))
        for _ in range(3):
            count()
        saving.result()


def caught(hold):
    """Some ranks skip a bad batch, and tell the others from inside the handler."""
    try:
        if (is_odd, not is_odd, True)[job.variant % 3]:
            raise ValueError("bad batch")
    except ValueError:
        hold()
        count()
    else:
        hold()
        count()


def caught_further_out(hold):
    """The barrier is in a `finally`, through which an exception passes on its way to a handler."""
    with contextlib.suppress(KeyError):
        try:
            if rank == (job.odd, after_odd)[job.variant % 2]:
                raise KeyError("no such sample")
        finally:
            hold()
            dist.barrier()


def caught_timeout(hold):
    hold()
    work = dist.all_reduce(torch.ones(4), async_op=True)
    try:
        work.wait(timedelta(seconds=0.5))
    except RuntimeError:
        work.wait()


def healthy():
    def hold_in(scene):
        def hold(share=is_odd):
            if scene == job.held and share:
                pause(share * job.seconds)
                print("paused")

        return hold

    hold_in("start")()
    dist.init_process_group("gloo")
    for scene in job.scenes:
        for _ in range(job.step):
            count()
        globals()[scene](hold_in(scene))
    count()
    if job.variant % 2:
        dist.destroy_process_group()
    hold_in("end")()


def operate(name, group, root, shape=(4, 6), dtype=torch.float32):
    data, members = torch.ones(shape, dtype=dtype), dist.get_world_size(group)
    each = [torch.empty_like(data) for _ in range(members)]
    if name == "all_reduce":
        dist.all_reduce(data, group=group)
    elif name == "broadcast":
        dist.broadcast(data, root, group)
    elif name == "reduce":
        dist.reduce(data, root, group=group)
    elif name == "all_gather":
        dist.all_gather(each, data, group)
    elif name == "gather":
        dist.gather(data, each if rank == root else None, root, group)
    elif name == "scatter":
        dist.scatter(data, each if rank == root else None, root, group)
    else:
        dist.barrier(group)


def mismatched():
    dist.init_process_group("gloo")
    group = dist.new_group(job.members) if len(job.members) < size or job.variant % 2 else None
    root = job.members[job.variant % len(job.members)]
    for step, name in enumerate(job.operations):
        if is_odd and step == job.step:
            if job.mistake == "operation":
                operate(job.other, group, root)
            elif job.mistake == "shape":
                operate(name, group, root, shape=job.other)
            elif job.mistake == "dtype":
                operate(name, group, root, dtype=getattr(torch, job.other))
            elif job.mistake == "root":
                operate(name, group, job.members[job.members.index(root) - 1])
            elif job.mistake == "extra":
                operate(job.other, group, root)
                operate(name, group, root)
        elif rank in job.members:
            operate(name, group, root)
        if job.in_step:
            dist.all_reduce(torch.ones(1))
    if job.last_barrier:
        dist.barrier()


if __name__ == "__main__":
    start_bystander()
    mismatched() if hasattr(job, "mistake") else healthy()
    print("done")
