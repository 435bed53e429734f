"""A stand-in for a CUDA build of torch, which takes effect when it is imported. It runs nothing on a GPU.

The machine has the cards that CUDA_VISIBLE_DEVICES lists. As with the real drivers, a question leaves
something behind in the process that asked: here a thread. A group that asks for nccl gets gloo, and
`asked` has its wish.
"""

import os
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist

asked = {}


def _cards():
    return [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]


def _count():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return len(_cards())


def _init_process_group(backend, _real=dist.init_process_group, **options):
    asked["backend"] = backend
    _real("gloo", **options)


torch._C._cuda_getDeviceCount = torch.cuda._device_count_nvml = lambda: _count()
torch.cuda.set_device = lambda index: asked.update(card=_cards()[index])
torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=f"uuid-{_cards()[index]}")
dist.is_nccl_available = lambda: True
dist.init_process_group = _init_process_group
