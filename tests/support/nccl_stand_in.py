"""A stand-in for torch's NCCL backend on CPU tensors, which takes effect when it is imported.

With this folder on PYTHONPATH, `import nccl_stand_in` lets a program call `init_process_group("nccl")`.
It is written from ProcessGroupNCCL.cpp, in C++, so it has no Python frames or threads. Its recorder is
torch's own. tests/gpu holds it against the real thing, where there is a GPU.

As with NCCL:
- A collective only enqueues. The host blocks later, in `.item()`, `torch.cuda.synchronize()` or a barrier,
  where it spins without the GIL and runs no signal handler.
- The first operation of a group, or between two ranks, blocks in set-up before it has an entry.
- A peer's end raises nothing. Only between ranks with different NCCL_HOSTID does the watchdog notice it,
  and only there does the proxy thread spin. It wakes often otherwise.
- The watchdog prints and aborts. It obeys TORCH_NCCL_ASYNC_ERROR_HANDLING, and its two long sleeps are four
  times TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC and TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.

Unlike NCCL:
- Any operator on a tensor that a pending collective uses blocks too, so DDP waits in `backward()`.
- A mismatch always hangs, and no operation ends before all its ranks have come.
- There is no `device_id=`, no start event and no dump file, and the ranks share one network namespace.

For tests: `long_kernel(seconds)` keeps the stream busy, and `failing_kernel()` is a device-side assert.
Each dump with entries, which may call CUDA, adds a line to the file that NCCL_STAND_IN_DUMPS names.
"""

import datetime
import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist

SOURCES = Path(__file__).with_name("nccl_native")


def _library():
    """Compiles it on first use, which takes most of a minute."""
    sources = [path.read_text() for path in sorted(SOURCES.rglob("*.?pp"))]
    inputs = [sources, torch.__version__, torch.version.git_version]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    library = SOURCES / "__pycache__" / (key + sysconfig.get_config_var("EXT_SUFFIX"))
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with open(library.with_name("lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library.with_suffix(".part"))
                os.rename(library.with_suffix(".part"), library)
    return library


def _compile(target):
    home = Path(torch.__file__).parent
    headers = home / "include"
    folders = [SOURCES, headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-o", target]
    command += [*(f"-I{folder}" for folder in folders), SOURCES / "module.cpp", f"-L{home / 'lib'}"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True, timeout=600)


_native = importlib.util.module_from_spec(importlib.util.spec_from_file_location("nccl_native", _library()))
_native.__spec__.loader.exec_module(_native)
long_kernel, failing_kernel = _native.long_kernel, _native.failing_kernel

_c10d, _bindings = dist.distributed_c10d, torch._C._distributed_c10d
_bindings.ProcessGroupNCCL = _c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = _native.ProcessGroupNCCL
_bindings._dump_nccl_trace = _native._dump_nccl_trace
_bindings._dump_nccl_trace_json = _native._dump_nccl_trace_json
_c10d._NCCL_AVAILABLE = True
_c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
dist.Backend.backend_capability["nccl"] = ["cpu", "cuda"]
torch.cuda.synchronize = _native.synchronize
