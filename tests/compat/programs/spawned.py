"""Scenes that must print the same under torch and under the adapter. Run: spawned.py MODULE SCENE..."""

import contextlib
import importlib
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from multiprocessing import shared_memory

import torch
import torch.distributed as dist

mp = importlib.import_module(sys.argv[1])
spawned = mp.get_context("spawn")
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
LOCK, DRAWN, SETTING = threading.Lock(), random.random(), "as at the top"
NAMES = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT OMP_NUM_THREADS GLOO_SOCKET_IFNAME".split()  # noqa: SIM905


@contextlib.contextmanager
def quietly():
    yield


@quietly()
def share(index, queue, lock, count, barrier, pipe, listed, model, views, block):
    with lock, LOCK:
        count.value += 1
        model.weight.data += 1
    barrier.wait()
    views[index].fill_(index + 1)
    listed.append(index)
    pipe.send(index)
    attached = shared_memory.SharedMemory(block)
    attached.buf[index] = 7
    queue.put((index, bytes(1 << 14)))


def sharing():
    queue, count, model = spawned.Queue(), spawned.Value("i", 0), torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    (ours, theirs), whole = spawned.Pipe(False), torch.zeros(300, 2)
    block = shared_memory.SharedMemory(create=True, size=2)
    with multiprocessing.managers.SyncManager(authkey=b"its own", ctx=mp.get_context("fork")) as manager:
        listed, views = manager.list(), [whole[0], whole[1], *(torch.zeros(1) for _ in range(300))]
        args = queue, spawned.Lock(), count, spawned.Barrier(2), theirs, listed, model.share_memory(), views
        context = mp.spawn(share, (*args, block.name), 2, join=False)
        theirs.close()
        print(sorted(queue.get()[0] for _ in range(2)), sorted([ours.recv(), ours.recv()]))
        while not context.join():
            pass
        print(count.value, model.weight.item(), whole[:3].tolist(), sorted(listed), bytes(block.buf[:2]))
    with contextlib.suppress(EOFError):
        ours.recv()
    block.unlink()


def describe(index, queue):
    own, parent = mp.current_process(), mp.parent_process()
    logging.info("logged")
    facts = own.name[:-1], own.daemon, parent.pid, parent.is_alive(), mp.get_start_method(), sys.argv[2:]
    queue.put((DRAWN, (SETTING, *facts, {name: os.environ.get(name) for name in NAMES})))


def surroundings():
    global SETTING
    SETTING, os.environ["RANK"], queue = "changed", "5", spawned.SimpleQueue()
    print(mp.start_processes(describe, (queue,), 2, daemon=True), flush=True)
    del os.environ["RANK"]
    drawn, facts = zip(queue.get(), queue.get(), strict=True)
    print(len({DRAWN, *drawn}), facts[0] == facts[1], str(facts[0]).replace(str(os.getpid()), "parent"))


def end(index, how):
    if index != 1:
        return
    if how == "raise":
        raise ValueError("bad batch")
    os.kill(os.getpid(), -how) if how < 0 else sys.exit(how)


def endings():
    for how in ("raise", 3, -signal.SIGKILL, 0):
        context = mp.spawn(end, (how,), 2, join=False)
        assert isinstance(context, torch.multiprocessing.ProcessContext)
        try:
            while not context.join():
                pass
            print("ok", [process.exitcode for process in context.processes])
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            pid = getattr(error, "error_pid", None) or error.pid  # its name in an older torch
            first, own = str(error).strip().splitlines()[0], pid == context.pids()[1]
            codes = [getattr(error, name, None) for name in ("error_index", "exit_code", "signal_name")]
            print(type(error).__name__, first, own, codes, "ValueError: bad batch" in str(error))


def outlast(index, asked, answers):
    asked.wait()
    if index == 0:
        sys.exit(3)
    time.sleep(2)
    answers.put(index)


def unjoined():
    """Nothing is stopped until the caller joins, and then only after the grace that it gives."""
    for grace in (None, 600):
        asked, answers = spawned.Event(), spawned.SimpleQueue()
        context = mp.spawn(outlast, (asked, answers), 2, join=False)
        print(context.join(0) if grace else all(one.is_alive() for one in mp.active_children()))
        asked.set()
        if not grace:
            context.processes[1].join()
        with contextlib.suppress(mp.ProcessExitedException):
            context.join(grace_period=grace)
        print(answers.get(), [process.exitcode for process in context.processes])


def add_up(index, first, port):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=first + index, world_size=3)
    if first + index == 2:
        time.sleep(3)  # the others wait for a rank that their own job does not have
    dist.all_reduce(total := torch.tensor(first + index))
    assert total == 3
    dist.destroy_process_group()


def halves():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    contexts = [mp.spawn(add_up, (first, port), count, join=False) for first, count in ((0, 2), (2, 1))]
    for context in contexts:
        while not context.join():
            pass
    print("added up")


def last_words(index):
    time.sleep(1)
    print("the caller's exit has waited")


def leaving():
    sys.stdout.flush()
    mp.spawn(last_words, join=False)


if __name__ == "__main__":
    import multiprocessing.managers

    for scene in sys.argv[2:]:
        globals()[scene]()
        sys.stdout.flush()
