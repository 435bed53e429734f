"""Programs for three ranks on gloo, run as `scenarios.py NAME`. The tests find lines by their comments."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

SO_MAX_PACING_RATE = 47
LONG = 2.5  # twice what the proof of a true deadlock takes


def one():
    return torch.ones(1)


def pairs():
    return [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]


# Deadlocks


def different_collectives(rank):
    if rank == 1:
        dist.barrier()  # odd barrier
    dist.all_reduce(one())  # usual all_reduce


def skipped_collective(rank):
    for step in range(2100):  # more than the flight recorder holds
        if rank != 2 or step < 2099:
            dist.all_reduce(one())  # skipped all_reduce
    dist.broadcast(one(), 0)  # early broadcast


def cycle_of_groups(rank):
    dist.all_reduce(one(), group=pairs()[rank])  # cycle


def two_of_three(rank):
    pair = pairs()[0]
    if rank == 2:
        time.sleep(600)
    dist.barrier(pair) if rank else dist.all_reduce(one(), group=pair)  # pair


def ddp_backward(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if rank:
        model(torch.ones(2)).sum().backward()  # backward
    dist.barrier()  # after backward


def receive_against_barrier(rank):
    if rank == 2:
        dist.recv(one(), 0)  # lone recv
    dist.barrier()  # beside recv


def all_receive_first(rank):
    request = dist.irecv(one(), (rank + 1) % 3)
    request.wait()  # request


def different_roots(rank):
    dist.broadcast(one(), 1 if rank == 0 else 0)  # roots


def lone_new_group(rank):
    if rank == 0:
        dist.new_group([0, 1])  # lone new_group
    dist.barrier()  # beside new_group


def awaited_later(rank):
    work = dist.barrier(async_op=True) if rank else dist.all_reduce(one(), async_op=True)
    work.wait()  # later


def in_a_thread(rank):
    with ThreadPoolExecutor() as pool:
        pool.submit(different_collectives, rank).result()


def beside_loader_workers(rank):
    for _ in torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork"):
        different_collectives(rank)


def beside_lightnings_progress_bar(rank):
    if rank == 0:
        from lightning.pytorch.callbacks.progress.rich_progress import CustomProgress

        CustomProgress().start()
    different_collectives(rank)


def after_a_thread_has_ended(rank):
    threading.Thread(target=time.sleep, args=(1.5,)).start()
    different_collectives(rank)


def host_leaves(rank):
    if rank:
        dist.all_reduce(one())  # left behind


def leaves_its_sockets_open(rank):
    if rank != 1:
        dist.barrier()  # left behind by a parent
    elif os.fork() == 0:
        time.sleep(LONG)


def leaves_before_new_group(rank):
    if rank != 1:
        dist.new_group([0, 1, 2])  # left behind at the store


def leaves_a_receiver_from_any_rank(rank):
    dist.barrier()
    if rank == 0:
        dist.recv(one())  # left listening


def beside_a_finished_rank(rank):
    dist.barrier()
    if rank < 2:
        dist.irecv(one(), 1 - rank).wait()  # beside the finished


# Healthy jobs


def slow_rank(rank):
    if rank == 0:
        time.sleep(LONG)
    dist.barrier()


def holds_the_gil(rank):
    if rank == 0:
        ctypes.PyDLL(None).usleep(int(LONG * 1e6))
    dist.barrier()


def throttle():
    """Let each connection carry a megabyte a second."""
    dist.barrier()
    for fd in map(int, os.listdir("/proc/self/fd")):
        ctypes.CDLL(None).setsockopt(
            fd, socket.SOL_SOCKET, SO_MAX_PACING_RATE, struct.pack("I", 1_000_000), 4
        )


def slow_collective(rank):
    throttle()
    dist.broadcast(torch.ones(int(LONG * 250_000)), 0)
    dist.barrier()


def slow_messages(rank):
    """Each rank waits for the next, and only the moving bytes show that all is well."""
    throttle()
    size = int(LONG * 250_000)
    for request in [
        dist.irecv(torch.ones(size), (rank - 1) % 3),
        dist.isend(torch.ones(size), (rank + 1) % 3),
    ]:
        request.wait()
    dist.barrier()


def sends_among_collectives(rank):
    for _ in range(3):
        if rank < 2:
            (dist.recv if rank else dist.send)(one(), 1 - rank)
        dist.all_reduce(one())
    if rank == 0:
        dist.recv(one(), 2)
    elif rank == 2:
        time.sleep(LONG)
        dist.send(one(), 0)
    dist.barrier()


def pending_but_not_blocked(rank):
    """Were rank 0 blocked in what it has begun, this would be a cycle."""
    pair = pairs()[0]
    if rank == 0:
        work = dist.barrier(async_op=True)
        time.sleep(LONG)
        dist.all_reduce(one(), group=pair)
        work.wait()
        return
    if rank == 1:
        dist.all_reduce(one(), group=pair)
    dist.barrier()


def unblocked_by(start, rank):
    pair = pairs()[0]
    if rank == 0:
        start(lambda: dist.all_reduce(one(), group=pair))
    elif rank == 1:
        dist.all_reduce(one(), group=pair)
    dist.barrier()


def unblocked_by_a_timer(rank):
    unblocked_by(lambda act: threading.Timer(LONG, act).start(), rank)


def unblocked_by_a_bare_thread(rank):
    import _thread

    unblocked_by(lambda act: _thread.start_new_thread(lambda: (time.sleep(LONG), act()), ()), rank)


def unblocked_by_another_process(rank):
    def start(act):
        context = multiprocessing.get_context("fork")
        event = context.Semaphore(0)
        context.Process(target=lambda: (time.sleep(LONG), event.release())).start()
        threading.Thread(target=lambda: (event.acquire(), act())).start()

    unblocked_by(start, rank)


def unblocked_by_a_signal(rank):
    pair = pairs()[0]
    if rank == 0:
        woken = threading.Event()
        signal.signal(signal.SIGALRM, lambda *_: woken.set())
        signal.setitimer(signal.ITIMER_REAL, LONG)
        waiter = threading.Thread(target=dist.barrier)
        waiter.start()
        woken.wait()
    if rank < 2:
        dist.all_reduce(one(), group=pair)
    dist.barrier() if rank else waiter.join()


def unblocked_by_anothers_signal(rank):
    """The handler itself makes the missing call, and no timer of the rank's announces it."""
    if rank == 0:
        signal.signal(signal.SIGWINCH, lambda *_: dist.send(one(), 1))
        with subprocess.Popen(["sh", "-c", f"sleep {LONG}; kill -WINCH $PPID"]), ThreadPoolExecutor() as pool:
            pool.submit(dist.recv, one(), 1).result()
    elif rank == 1:
        dist.recv(one(), 0)
        dist.send(one(), 0)
    dist.barrier()


def with_an_outsider(rank, form, wait):
    """Rank 0 has a second group, with a server that is slow to answer."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:

        def serve():
            group = dist.ProcessGroupGloo(dist.PrefixStore(prefix, dist.FileStore(f"{folder}/s", 2)), 1, 2)
            time.sleep(LONG)
            group.send([one()], 0, 0).wait()
            group.recv([one()], 0, 0).wait()

        prefix = "" if form is unlisted else "side//cpu/"
        if rank == 0:
            (server := context.Process(target=serve)).start()
            group = form(dist.FileStore(f"{folder}/s", 2))
            wait(group)
            group.send([one()], 1, 0).wait()
            server.join()
    dist.barrier()


def unlisted(store):
    return dist.ProcessGroupGloo(dist.PrefixStore("", store), 0, 2)


def listed(store):
    """As libraries do that send weights to an inference server."""
    c10d = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(2, 0, [], "gloo", store, "side", timeout=timedelta(hours=1))
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


def waits_for_an_outsider(rank):
    with_an_outsider(rank, unlisted, lambda group: group.recv([one()], 1, 0).wait())


def waits_for_an_outsider_in_a_listed_group(rank):
    with_an_outsider(rank, listed, lambda group: dist.recv(one(), 1, group))


def reads_until_the_sender_hangs_up(rank):
    dist.barrier()
    if rank == 0:
        dist.send(one(), 1)
    elif rank == 1:
        with contextlib.suppress(RuntimeError):
            while True:
                dist.recv(one(), 0)


def catches_a_late_hang_up(rank):
    """A child keeps the connections of the finished rank open for a while."""
    dist.barrier()
    if rank == 0:
        if os.fork() == 0:
            time.sleep(LONG)
        os._exit(0)
    with contextlib.suppress(RuntimeError):
        dist.recv(one(), 0)


def one_operation_times_out(rank):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=LONG)
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            group.allreduce([one()], options).wait()
    dist.barrier()


def gives_up_waiting(rank):
    pair = pairs()[0]
    if rank == 0:
        work = dist.barrier(async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=LONG))
    if rank < 2:
        dist.all_reduce(one(), group=pair)
    dist.barrier() if rank else work.wait()


def means_to_time_out(rank):
    hasty = dist.new_group(timeout=timedelta(seconds=LONG + 1))
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.barrier(hasty)
    dist.barrier()


def slow_root(rank):
    """Rank 1 needs only the root for its broadcast, not rank 2, which waits for it."""
    pair = pairs()[1]
    if rank == 0:
        time.sleep(LONG)
    if rank == 2:
        dist.barrier(pair)
    dist.broadcast(one(), 0)
    if rank == 1:
        dist.barrier(pair)


def after_a_new_start(rank):
    """The new pair has the name of the old, whose barrier was its first collective."""
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.barrier(pair)
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    pair = dist.new_group([0, 1])
    if rank == 2:
        time.sleep(2 * LONG)
        dist.send(one(), 1)
        return
    dist.send(one(), 0, pair) if rank else dist.recv(one(), 1, pair)
    if rank:
        dist.recv(one(), 2)
    dist.all_reduce(one(), group=pair)


def finishes_early_by_right(rank):
    pair = pairs()[1]
    dist.barrier()
    if rank == 1:
        time.sleep(LONG)
    if rank:
        dist.barrier(pair)


# Stalls


def sleeps_for_ever(rank):
    if rank == 1:
        time.sleep(600)  # asleep
    dist.all_reduce(one())  # waits for the sleeper


def deadlock_with_a_live_thread(rank):
    if rank == 0:
        threading.Thread(target=time.sleep, args=(600,), name="uploader", daemon=True).start()
    cycle_of_groups(rank)


def deadlock_with_a_time_out(rank):
    dist.recv(one(), (rank + 1) % 3, dist.new_group(timeout=timedelta(minutes=5)))


def deadlock_under_another_torch(rank):
    del torch._C._distributed_c10d._dump_fr_trace
    different_collectives(rank)


def sleeps_after_the_first_step(rank):
    """The others then wait inside DDP's forward, with its lock held."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        if rank == 0:
            time.sleep(600)


class Stuck:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(600)  # in the worker


def all_loaders_hang(rank):
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
    next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1, multiprocessing_context="fork")))


def patient(rank):
    import rankrun

    if rank == 0:
        with rankrun.patience(60):
            time.sleep(LONG + 1)
    dist.barrier()


if __name__ == "__main__":
    delays = {"never_joins": [0, 0, 600], "one_joins_late_and_one_never": [0, 2.9, 600]}
    if sys.argv[1] in delays:
        time.sleep(delays[sys.argv[1]][int(os.environ["RANK"])])
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.get_rank())
