"""The nodes find the network that they share, however their names and routes mislead."""

import sys

import pytest
from cluster.ways import WAYS, Way

SHOW = """
import os
print(*map(os.environ.get, ["MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]))
"""
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(1)
dist.all_reduce(total)
print(int(total))
"""
# The driver is on the first node, whose own connection to it proves nothing.
BATCH = ("salloc", "-Q", "--nodelist=node[1-2]", "--ntasks=3")
CASES = {
    "ssh": ("login", WAYS["ssh"]),
    "ssh-from-a-node": ("node1", WAYS["ssh"]),
    "localhost": ("node1", Way(("--hosts", "localhost:2,node2"))),
    "slurm": ("node1", Way((), BATCH)),
    "mpich": ("login", WAYS["mpich"]),
    "openmpi": ("login", WAYS["openmpi"]),
    "join": ("login", Way((), ("srun", "--nodelist=node[1-2]", "--ntasks=3"))),
}


@pytest.fixture
def awkward(lab):
    with lab.own_name_on_loopback(*lab.nodes), lab.second_interface():
        yield lab


def run(cli, lab, case, *words):
    host, way = CASES[case]
    return cli.run(*way.words, *words, prefix=lab.command(host, way.around)).ok()


@pytest.mark.parametrize("case", ["ssh", "ssh-from-a-node", "localhost", "slurm", "mpich", "openmpi"])
def test_the_shared_network_is_chosen(cli, awkward, case):
    result = run(cli, awkward, case, "-c", SHOW)
    assert (result.lines, result.stderr) == ([f"{awkward.address('node1')} eth0 None"] * 3, "")


@pytest.mark.torch
@pytest.mark.parametrize("case", ["localhost", "slurm", "join"])
def test_gloo_works_there(cli, awkward, case):
    assert run(cli, awkward, case, "--timeout=90", cli.write(ALL_REDUCE)).stdout.split() == ["3"] * 3


def test_the_users_own_interface_is_kept(cli, lab):
    result = run(cli, lab, "ssh", "--env=GLOO_SOCKET_IFNAME=ib0", "-c", SHOW)
    assert result.lines == [f"{lab.address('node1')} ib0 None"] * 3


def test_the_network_of_the_login_is_not_taken_if_the_nodes_cannot_use_it(cli, lab):
    with lab.side_network() as addresses:
        hosts = f"{addresses['node1']},{addresses['node2']}"
        result = Way(("--hosts", hosts)).run(cli, lab, "-c", SHOW)
    assert (result.ok().lines, result.stderr) == ([f"{lab.address('node1')} eth0 None"] * 2, "")


def test_nodes_that_cannot_reach_each_other_still_run_and_are_named(cli, lab):
    with lab.apart("node1", "node2"):
        result = WAYS["ssh"].run(cli, lab, "--no-python", sys.executable, "-c", "print('ran')")
    assert result.ok().lines == ["ran"] * 3
    assert {"node1", "node2"} <= set(result.stderr.split()) and "firewall" in result.stderr
