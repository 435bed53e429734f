"""The pytest side of the cluster. A conftest.py imports the fixture from here."""

import os
from collections.abc import Iterator

import pytest

from cluster import Cluster, missing


def require_cluster() -> None:
    """Skip where the cluster cannot run. In CI that would hide every multi-node test, so there it fails."""
    if reason := missing():
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    """A login node and three nodes, each with four processors and two GPUs in Slurm's eyes."""
    require_cluster()
    with Cluster(3) as running:
        yield running
