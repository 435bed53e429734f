"""Integrates 4 / (1 + x^2) over [0, 1] with mpi4py. Each rank must be an MPI task of its own.

rankrun -n 2 --mpi-ranks examples/mpi_pi.py
"""

import math

from mpi4py import MPI

STRIPS = 100_000

world = MPI.COMM_WORLD
middles = ((strip + 0.5) / STRIPS for strip in range(world.rank, STRIPS, world.size))
pi = world.allreduce(sum(4 / (1 + x * x) for x in middles) / STRIPS)
ranks = world.allgather(world.rank)

assert math.isclose(pi, math.pi, rel_tol=1e-9)
if world.rank == 0:
    print(f"result on {len(ranks)} ranks: pi {pi:.8f}")
