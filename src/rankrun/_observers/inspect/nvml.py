"""Prints what NVML says of each GPU, as one line of JSON by UUID. It is a program, and needs no rankrun.

NVML keeps descriptors and a thread, which no parent of ranks may have, and can block on a sick card.
"""

import ctypes
import json
from ctypes import byref, c_uint, c_ulonglong

_UUID_SIZE = 96  # NVML_DEVICE_UUID_V2_BUFFER_SIZE


def read() -> dict[str, list[int | None]]:
    """Gives the fields of a GpuReading. Each call of NVML returns 0 for success."""
    nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(byref(count)):
        return {}
    readings: dict[str, list[int | None]] = {}
    for number in range(count.value):
        card, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_SIZE)
        if nvml.nvmlDeviceGetHandleByIndex_v2(number, byref(card)):
            continue  # a cgroup hides it, or it is lost
        if nvml.nvmlDeviceGetUUID(card, uuid, _UUID_SIZE):
            continue
        rates, memory = (c_uint * 2)(), (c_ulonglong * 3)()  # gpu, memory; and total, free, used
        busy = None if nvml.nvmlDeviceGetUtilizationRates(card, rates) else rates[0]
        sizes = [None, None] if nvml.nvmlDeviceGetMemoryInfo(card, memory) else [memory[2], memory[0]]
        readings[uuid.value.decode().removeprefix("GPU-").replace("-", "")] = [number, busy, *sizes]
    nvml.nvmlShutdown()
    return readings


if __name__ == "__main__":
    print(json.dumps(read()))
