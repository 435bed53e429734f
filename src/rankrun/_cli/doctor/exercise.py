"""What one end of a trial does, in a process of its own. Each yield ends a step, and so renews its time."""

import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankrun._cli.doctor.trials import Trial
from rankrun._environ.gpus import visible_gpus

# Elements of 4 bytes. A size is tried only if the last was quick, so that a slow link is not taken for hung.
_SIZES = (1 << 16, 1 << 19, 1 << 22, 1 << 25)
_QUICK = 0.03
_REPEATS = 5


def count_gpus() -> Iterator[tuple[int, str]]:
    """Gives the number of GPUs that NCCL can use, and their model."""
    if visible_gpus(os.environ):
        torch.cuda.init()  # which raises with the driver's complaint, where a count would only be 0
    count = torch.cuda.device_count() if dist.is_nccl_available() else 0
    yield count, torch.cuda.get_device_name(0) if count else ""


def take_part(trial: Trial, rank: int, name: str) -> Iterator[float]:
    """Gives the best speed so far, and raises if a sum is wrong."""
    size, gpu = len(trial.ends), trial.ends[rank].gpu
    # NCCL reads them once in a process, at its first use.
    os.environ.update(dict.fromkeys(trial.switch.split(), "1"))
    torch.set_num_threads(1)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    device = "cpu" if gpu is None else "cuda"
    square = torch.ones(64, 64, device=device)
    if (square @ square).sum().item() != 64**3:
        raise ArithmeticError("a product of matrices came out wrong")
    yield 0.0

    never = timedelta(days=1)  # the tester keeps the time, since NCCL's own limit ends in a slow abort
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=never)
    backend = "gloo" if gpu is None else "nccl"
    dist.init_process_group(
        backend, store=dist.PrefixStore(name, store), rank=rank, world_size=size, timeout=never
    )
    yield 0.0

    best = 0.0
    for count in _SIZES if size > 1 else _SIZES[:1]:
        pattern = torch.arange(count, dtype=torch.int32, device=device) % 251
        seconds = min(_timed_sum(pattern, rank, size) for _ in range(_REPEATS))
        # This much crosses each link of a ring. nccl-tests calls the quotient "bus bandwidth".
        best = max(best, 4 * count * 2 * (size - 1) / size / seconds)
        yield best
        if seconds > _QUICK:
            break


def _timed_sum(pattern: Any, rank: int, size: int) -> float:
    data = pattern + rank % 2
    _agreed(0.0, pattern.device)  # so that all begin together
    began = time.perf_counter()
    dist.all_reduce(data)
    data[0].item()  # NCCL's call only puts the work in a queue
    seconds = time.perf_counter() - began
    # Faulty peer-to-peer access can lose writes without any error.
    if not torch.equal(data, pattern * size + size // 2):
        raise ArithmeticError("all_reduce gave wrong sums")
    return _agreed(seconds, pattern.device)


def _agreed(seconds: float, device: object) -> float:
    """Returns the longest of all ends' times, by which all then decide alike."""
    longest = torch.tensor([seconds], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return float(longest.item())
