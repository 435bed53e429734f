"""The pytest side of the cluster. tests/conftest.py offers these fixtures to every test."""

import os
import shutil
from collections.abc import Callable, Iterator

import psutil
import pytest
from support.waiting import until

from cluster import Cluster, config, missing


def require_cluster(missing: Callable[[], str | None] = missing) -> None:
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


@pytest.fixture
def lab(request, cluster):
    """The cluster, on which the test must leave no process. Damage to it is repaired."""
    assert request.node.get_closest_marker("root"), "a test that asks for lab as it runs must be marked root"
    # XDG_STATE_HOME is not forwarded, so nodes keep what they learn of imports in the home that tests share.
    shutil.rmtree(cluster.path("login", f"{config.HOME}/.local/state/rankrun/imports"), ignore_errors=True)
    yield cluster
    try:
        until(lambda: not any(map(cluster.processes, cluster.hosts)), "the cluster's processes to end", 10)
    except AssertionError:
        left = {host: cluster.processes(host) for host in cluster.hosts}
        lines = [f"{host}: {psutil.Process(pid).cmdline()}"[:200] for host in left for pid in left[host]]
        cluster.restore(*cluster.nodes)
        pytest.fail("The test left behind:\n" + "\n".join(lines), pytrace=False)
    cluster.restore(*(node for node in cluster.nodes if node not in cluster.holders))


@pytest.fixture
def login(lab, cli):
    """Starts rankrun on the login node, with a state folder of the test's own. Keywords are variables."""

    def start(*words, **env):
        prefix = lab.command("login", [], {"XDG_STATE_HOME": str(cli.folder / "state"), **env})
        return cli.start(*words, prefix=prefix)

    return start
