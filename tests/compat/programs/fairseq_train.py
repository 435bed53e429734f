"""`fairseq_train.py [field=value]...` calls call_main on a flat namespace. Each rank writes seen-<rank>.json.

With `culprit=N` that rank raises.
"""

import contextlib
import json
import logging
import socket
import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist

from rankrun.compat.fairseq import call_main

# fairseq's own train.py also sets up logging at its top, and decorates with a context manager.
logging.basicConfig(level="INFO", stream=sys.stdout)


@contextlib.contextmanager
def logged():
    yield
    logging.getLogger("train").info("done")


@logged()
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
