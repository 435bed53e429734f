"""Prints a draw from every global source of randomness, before and after seeding."""

import json
import multiprocessing
import random
import tempfile
import uuid

import numpy.random
import sympy.core.random
import torch
import torch.fx.experimental.symbolic_shapes


def draw():
    return {
        "random": random.random(),
        "numpy": numpy.random.rand(),
        "torch": torch.rand(1, dtype=float).item(),
    }


unseeded = draw() | {
    "initial_seed": torch.initial_seed(),
    "sympy": sympy.core.random.random(),
    "uuid": uuid.uuid4().hex,
    "tempfile": tempfile.mktemp(),
    "authkey": multiprocessing.current_process().authkey.hex(),
}
for seed in (random.seed, numpy.random.seed, torch.manual_seed):
    seed(5)
print(json.dumps({"unseeded": unseeded, "seeded": draw()}))
