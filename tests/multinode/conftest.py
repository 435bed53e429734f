import psutil
import pytest
from cluster.fixtures import cluster
from support.waiting import until

__all__ = ["cluster"]


@pytest.fixture
def lab(cluster):
    """The cluster, on which the test must leave no process. Damage to it is repaired."""
    yield cluster
    try:
        until(lambda: not any(map(cluster.processes, cluster.hosts)), "the cluster's processes to end", 10)
    except AssertionError:
        left = {host: cluster.processes(host) for host in cluster.hosts}
        lines = [f"{host}: {psutil.Process(pid).cmdline()}"[:200] for host in left for pid in left[host]]
        cluster.restore(*cluster.nodes)
        pytest.fail("The test left behind:\n" + "\n".join(lines), pytrace=False)
    cluster.restore(*(node for node in cluster.nodes if node not in cluster.holders))
