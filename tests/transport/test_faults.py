"""Every row of the fault table gets the same verdict on every transport."""

import pytest
from cluster.ways import WAYS, each_way
from support import faults


@each_way()
@pytest.mark.parametrize("fault", faults.params())
def test_fault(cli, lab, way, fault):
    report = faults.check(cli, fault, *way.words, culprit=2, prefix=lab.command("login", way.around))
    assert len({rank["host"] for rank in report["ranks"]} & set(lab.nodes)) == 2


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
@pytest.mark.parametrize("name", ["exception", "killed"])
def test_fault_with_a_task_for_each_rank(cli, lab, mpi, name):
    faults.check(cli, faults.BY_NAME[name], *WAYS[mpi].words, "--mpi-ranks", prefix=lab.command("login", []))


@pytest.mark.parametrize("fault", faults.params())
def test_fault_is_told_to_every_node_that_joined(cli, lab, fault):
    words = ["--nnodes=2", "--master-addr=node1", "--master-port=29600"]
    _, _, *rest = faults.prepare(cli, fault, culprit=2)
    nodes = {
        node: cli.start(
            *words,
            f"--node-rank={node}",
            f"--nproc-per-node={2 - node}",
            f"--log-dir=logs{node}",
            *rest,
            prefix=lab.command(lab.nodes[node], []),
        )
        for node in (1, 0)
    }
    for node, job in nodes.items():
        faults.verify(fault, job.wait(), cli.report(f"logs{node}"), culprit=2)
