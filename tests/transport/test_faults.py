"""Every row of the fault table gets the same verdict on every transport."""

import pytest
from cluster.ways import WAYS
from support import faults

# The agent and the driver judge a fault alike on every transport. So ssh has all rows, and each other way
# has a report, a death, a look at all ranks and a broken collective.
ON_EVERY_WAY = ("exception", "killed", "timeout", "gloo-killed")


def cells():
    for row in faults.params():
        for name, way in WAYS.items():
            rest = [] if name == "ssh" or row.id in ON_EVERY_WAY else [pytest.mark.exhaustive]
            yield pytest.param(way, *row.values, id=f"{row.id}-{name}", marks=[*row.marks, *rest])


@pytest.mark.parametrize(("way", "fault"), list(cells()))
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
