"""Says which GPUs a rank uses, when `rankrun top` asks.

Only the rank's own CUDA driver knows. NVML's pids are not those of a container, its numbers are not those of
CUDA_VISIBLE_DEVICES, and a program may choose any device that it sees.
"""

import ctypes
import os

from rankrun._observers.inspect.messages import GetGpuUse, HeldGpus
from rankrun._rank.link import AgentLink


def serve(link: AgentLink) -> None:
    link.handlers[GetGpuUse] = lambda *_: link.send(HeldGpus(_held()))


def _held() -> list[str]:
    """It neither loads nor starts CUDA: before the program has, each call only returns an error."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return []
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    uuid, found = ctypes.create_string_buffer(16), []
    for ordinal in range(0 if cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value):
        failed = (
            cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            or cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            or cuda.cuDeviceGetUuid(uuid, device)
        )
        if active and not failed:
            found.append(uuid.raw.hex())
    return found
