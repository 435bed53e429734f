"""Takes the place of an ESPnet trainer, and finds its rank as ESPnet's DistributedOption does.

It writes what it saw to seen-<rank>.json. Then, by its first word: `sum` forms a gloo group, `wait` never
ends, and `fail` has rank 1 exit with 3 while the others wait.
"""

import itertools
import json
import os
import socket
import sys
import time
from pathlib import Path

flags, env = dict(itertools.pairwise(sys.argv)), os.environ
if flags.get("--dist_launcher") == "slurm":
    assert env["SLURM_STEP_NUM_NODES"] == env["SLURM_NTASKS"] and env["SLURM_STEP_NODELIST"]
    assert env["SLURM_PROCID"] == env["SLURM_NODEID"] and env["SLURM_LOCALID"] == "0"
    rank, size = int(env["SLURM_NODEID"]), int(env["SLURM_STEP_NUM_NODES"])
elif flags.get("--dist_launcher") == "mpi":
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
else:
    rank, size = int(flags.get("--dist_rank", 0)), int(flags.get("--dist_world_size", 1))

seen = {"words": sys.argv[1:], "host": socket.gethostname(), "env": dict(env), "pid": os.getpid()}
method = flags.get("--dist_init_method")
if sys.argv[1] == "sum":
    import torch
    import torch.distributed as dist

    address = method or f"tcp://{flags['--dist_master_addr']}:{flags['--dist_master_port']}"
    dist.init_process_group(flags["--dist_backend"], address, rank=rank, world_size=size)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    seen["sum"] = int(total)
elif method:
    Path(method.removeprefix("file://")).touch()
print(f"trainer {rank} of {size} is up", flush=True)
Path(f".{rank}").write_text(json.dumps(seen))
Path(f".{rank}").rename(f"seen-{rank}.json")

if sys.argv[1] == "fail" and rank == 1:
    while len(list(Path().glob("seen-*"))) < size:
        time.sleep(0.01)
    print("the loss is nan", file=sys.stderr, flush=True)
    os._exit(3)
if sys.argv[1] in ("fail", "wait"):
    time.sleep(600)
