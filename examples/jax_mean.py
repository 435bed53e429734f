"""Averages an array that is spread over the ranks' devices, with JAX.

rankrun -n 2 --framework jax examples/jax_mean.py
"""

import jax
import numpy
from jax.sharding import NamedSharding, PartitionSpec

import rankrun

place = rankrun.init()  # jax.distributed.initialize, with this rank's number and the coordinator's address

mesh = jax.make_mesh((jax.device_count(),), ("ranks",))
own_part = numpy.full(4 * jax.local_device_count(), float(place.rank))
spread = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("ranks")), own_part)
mean = float(jax.jit(jax.numpy.mean)(spread))

assert mean == (place.world_size - 1) / 2
if place.rank == 0:
    print(f"result on {jax.process_count()} ranks: mean {mean}")
