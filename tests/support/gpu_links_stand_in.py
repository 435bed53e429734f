"""A stand-in for a node's GPUs and the links between them, with faults. It is installed as sitecustomize.

Tensors stay on the processor and NCCL's groups are gloo's. It keeps these traits of the real ones: CUDA
cannot be used in the fork of a process that has started it, NCCL connects at the first collective and refuses
two ranks on one GPU, and it reads NCCL_P2P_DISABLE once in a process.

GPU_FAULTS maps a GPU or a pair of them, such as "1" or "0 2", to its fault. A group has the faults of all its
members and pairs. A fault whose name ends in "-p2p" goes away without peer-to-peer.
"""

import functools
import importlib.util
import json
import os
import sys
import time

_NCCL_ERROR = """\
NCCL error in: ProcessGroupNCCL.cpp:3699, unhandled system error (run with NCCL_DEBUG=INFO for details)
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
Error: failed to extend /dev/shm/nccl-x to 9637892 bytes, error: No space left on device (28)"""


def _install(torch):
    dist, state = torch.distributed, {}
    faults = json.loads(os.environ.get("GPU_FAULTS", "{}"))
    cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    real_init, real_sum = dist.init_process_group, dist.all_reduce

    def start():
        if state.setdefault("pid", os.getpid()) != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def set_device(index):
        start()
        state["card"] = cards[index]
        if faults.get(cards[index]) == "dead":
            raise RuntimeError(
                "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be..."
            )

    def on_processor(make):
        return lambda *args, device=None, **options: make(*args, **options)

    def init_process_group(backend, **options):
        state["backend"] = backend
        real_init("gloo", **options)

    @functools.cache
    def connect():
        members = [None] * dist.get_world_size()
        dist.all_gather_object(members, (os.uname().nodename, state["card"]))
        assert len(set(members)) == len(members), "Duplicate GPU detected"
        here = {card for host, card in members if host == os.uname().nodename}
        met = [fault for key, fault in faults.items() if set(key.split()) <= here and len(here) > 1]
        direct = os.environ.get("NCCL_P2P_DISABLE") != "1"
        return {fault.removesuffix("-p2p") for fault in met if direct or not fault.endswith("-p2p")}

    def all_reduce(tensor, *args):
        met = connect() if state["backend"] == "nccl" else ()
        if "crash" in met and dist.get_rank() == 1:
            os.abort()
        if "error" in met:
            raise dist.DistBackendError(_NCCL_ERROR)
        if met and {"hang", "crash"} & met:  # NCCL does not notice that a peer on its node has gone
            time.sleep(600)
        real_sum(tensor, *args)
        if tensor.numel() > 1:
            # Far slower than gloo, so that a busy machine changes no speed by much.
            time.sleep(tensor.nbytes / (0.4e6 if "slow" in met else 4e6))
            tensor[-1] += "corrupt" in met

    torch.cuda.init, torch.cuda.set_device = start, set_device
    torch.cuda.device_count = lambda: len(cards)
    torch.cuda.get_device_name = lambda index: "Stand-in"
    torch.ones, torch.arange, torch.tensor = map(on_processor, (torch.ones, torch.arange, torch.tensor))
    dist.is_nccl_available = lambda: True
    dist.init_process_group, dist.all_reduce = init_process_group, all_reduce


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _install(module))
        return spec


sys.meta_path.insert(0, _AfterTorch())
