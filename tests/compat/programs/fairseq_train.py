"""`fairseq_train.py [field=value]...` calls call_main on a flat namespace. Each rank writes seen-<rank>.json.

With `culprit=N` that rank raises.
"""

import json
import socket
import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist

from rankrun.compat.fairseq import call_main


def train(cfg, *, offset):
    rank = cfg.distributed_rank
    if getattr(cfg, "culprit", None) == str(rank):
        raise KeyError("no such label")
    total = torch.tensor(rank + offset)
    dist.all_reduce(total)
    assert (rank, cfg.distributed_world_size) == (dist.get_rank(), dist.get_world_size())
    Path(f"seen-{rank}.json").write_text(json.dumps([socket.gethostname(), cfg.device_id, int(total)]))
    dist.destroy_process_group()  # or under other launchers gloo's thread may abort the exit


if __name__ == "__main__":
    call_main(Namespace(**dict(word.split("=") for word in sys.argv[1:])), train, offset=1)
