"""Each node counts and binds its own GPUs, which here are only names in a list."""

import pytest
from cluster.ways import Way

SHOW = ("--no-python", "sh", "-c", "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("words", [(), ("--mpi-ranks", "--cmd", "mpirun.mpich")], ids=["ssh", "mpi-ranks"])
def test_each_node_shows_its_chosen_gpus(cli, lab, words):
    cli.write("[ $(hostname) = node1 ] && CUDA_VISIBLE_DEVICES=4,5,6,7", "env.sh")
    way = Way(("--hosts", "node1:gpus=2+3,node2:gpus=1", "--envfile", "env.sh", *words))
    assert way.run(cli, lab, *SHOW).ok().lines == ["0 0 6,7", "1 1 6,7", "2 0 1"]


def test_nodes_count_the_gpus_that_env_lists(cli, lab):
    way = Way(("--hosts", "node1,node2", "--nproc-per-node", "gpu", "--env", "CUDA_VISIBLE_DEVICES=1,3"))
    assert way.run(cli, lab, *SHOW).ok().lines == ["0 0 1,3", "1 1 1,3", "2 0 1,3", "3 1 1,3"]


@pytest.mark.torch
def test_a_node_without_the_devices_is_named(cli, lab):
    result = Way(("--hosts", "node1", "--nproc-per-node", "xpu")).run(cli, lab, *SHOW)
    assert (result.returncode, "finds no XPU there" in result.stderr) == (125, True)
