"""A cluster on one Linux machine: real sshd, Slurm, Open MPI and MPICH, each node in its own namespaces.

It needs root and the Debian packages in packages.txt. By hand, from the tests folder:

    python -m cluster up --nodes 3
    python -m cluster exec login srun -N3 hostname
    python -m cluster down

With `up --kubernetes` the same hosts run a real Kubernetes instead: see the folder of that name.
"""

from cluster.config import MPI4PY_ON_MPICH, MPI4PY_ON_OPENMPI
from cluster.control import Cluster, ClusterError
from cluster.needs import missing

__all__ = ["MPI4PY_ON_MPICH", "MPI4PY_ON_OPENMPI", "Cluster", "ClusterError", "missing"]
