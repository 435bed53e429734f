"""Decides what backend="auto" comes to, from the GPUs that the job's ranks have.

The ranks decide together, at the store, since a group hangs if its members choose differently.
"""

import os
import sys
from typing import Any, NamedTuple

from rankrun._environ.placement import Placement

_REPORTS, _COUNT, _CHOICE = (f"rankrun/backend/{name}" for name in ("reports", "count", "choice"))


class _GpuReport(NamedTuple):
    """What one rank tells the others."""

    rank: str
    host: str
    gpu: str  # the UUID of its GPU, or empty if NCCL has none to use
    lack: str  # why it cannot use a GPU that it sees


def select_gpu(placement: Placement) -> int | None:
    """Makes this rank's GPU torch's current one, and returns its index, or None if torch has none."""
    cuda = sys.modules["torch"].cuda
    count = cuda.device_count()
    if not (count and cuda.is_available()):
        return None
    device: int = placement.local_rank % count
    cuda.set_device(device)
    return device


def agree_on_backend(store: Any, placement: Placement, device: int | None) -> str:
    """Returns nccl if every rank has a GPU of its own, and else gloo. The last rank to come decides."""
    report = _own_report(placement, device)
    store.append(_REPORTS, "\t".join(report) + "\n")
    if store.add(_COUNT, 1) == placement.world_size:
        lines = store.get(_REPORTS).decode().splitlines()
        store.set(_CHOICE, "\t".join(_obstacle([_GpuReport(*line.split("\t")) for line in lines])))
    if not (report.gpu or report.lack):
        return "gloo"  # this rank alone settles that, so it need not wait
    teller, obstacle = store.get(_CHOICE).decode().split("\t")
    if teller == report.rank:
        print(f"rankrun: the job's backend is gloo, and not nccl on its GPUs: {obstacle}", file=sys.stderr)
    return "gloo" if obstacle else "nccl"


def _own_report(placement: Placement, device: int | None) -> _GpuReport:
    torch, gpu, lack = sys.modules["torch"], "", ""
    if device is not None and torch.distributed.is_nccl_available():
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    elif device is not None:
        lack = "was built without NCCL. Install a build that has it."
    elif placement.device is not None:
        lack = "cannot use the GPUs there. Check the driver, and that torch is not a CPU build."
    return _GpuReport(str(placement.rank), os.uname().nodename, gpu, lack)


def _obstacle(reports: list[_GpuReport]) -> tuple[str, str]:
    """Returns the rank that is to say why NCCL cannot serve, and the reason. Both are empty if it can."""
    reports = sorted(reports, key=lambda report: int(report.rank))
    teller = next((report.rank for report in reports if report.gpu or report.lack), "")
    holders: dict[tuple[str, str], str] = {}
    for rank, host, gpu, lack in reports:
        if lack:
            return teller, f"the torch on {host} {lack}"
        if not gpu:
            return teller, f"rank {rank} has no GPU on {host}. Give it one, or leave that node out."
        if (holder := holders.setdefault((host, gpu), rank)) != rank:  # as NCCL compares them
            return teller, f"ranks {holder} and {rank} share a GPU on {host}. Run fewer ranks there."
    return "", ""
