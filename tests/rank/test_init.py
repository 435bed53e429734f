"""`init()` forms a gloo group under other launchers, on a network that misleads every guess."""

import contextlib
import shlex
import sys

import pytest

pytestmark = pytest.mark.torch

PROGRAM = """
import os, sys, torch, torch.distributed as dist
from rankrun import init

place = init(init_method=sys.argv[1] if sys.argv[1:] else None)
assert init() == place
total = torch.tensor(place.rank + 1)
dist.all_reduce(total)
with open(f"rank{place.rank}", "w") as file:
    interfaces = map(os.environ.get, ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
    print(place.launcher, int(total), *interfaces, file=file)
dist.destroy_process_group()
"""
PYTHON = shlex.quote(sys.executable)
TORCHRUN = f"{PYTHON} -m torch.distributed.run --no-python --nnodes 2 --master-addr node1 --master-port 29512"
BY_HAND = """srun -w node[1-2] sh -c 'exec env -i RANK=$SLURM_PROCID WORLD_SIZE=2 "$@"' sh"""


@pytest.fixture
def launch(cluster, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(launcher, init_method=""):
        command = f"{launcher} {PYTHON} program.py {init_method}"
        done = cluster.run("login", ["sh", "-c", command], cwd=tmp_path, timeout=120)
        return done, [file.read_text().split() for file in sorted(tmp_path.glob("rank?"))]

    return run


@pytest.mark.parametrize(
    ("name", "launcher", "init_method", "ranks"),
    [
        ("slurm", "srun -w node[1-2] -n3 -m cyclic", "", 3),
        ("openmpi", "mpirun.openmpi --mca oob_tcp_if_include eth0 --host node2,node1", "", 2),
        ("mpich", "mpirun.mpich -hosts node2,node1 -n 2", "", 2),
        ("torchrun", f"""srun -w node[1-2] sh -c '{TORCHRUN} --node-rank $SLURM_NODEID "$@"' sh""", "", 2),
        ("env", BY_HAND, "file://$PWD/store", 2),
        ("env", BY_HAND, "tcp://node1:29513", 2),
    ],
    ids=["srun", "openmpi", "mpich", "torchrun", "file", "tcp"],
)
def test_the_group_forms_on_an_awkward_network(cluster, launch, name, launcher, init_method, ranks):
    with contextlib.ExitStack() as stack:
        stack.enter_context(cluster.own_name_on_loopback(*cluster.nodes))
        stack.enter_context(cluster.second_interface(*cluster.nodes))
        done, seen = launch(launcher, init_method)
    assert done.returncode == 0, done.stderr
    assert seen == [[name, str(ranks * (ranks + 1) // 2), "eth0", "None"]] * ranks


def test_one_node_needs_no_interface(launch):
    done, seen = launch("mpirun.mpich -n 2")
    assert seen == [["mpich", "3", "None", "None"]] * 2, done.stderr


def test_without_a_master_it_says_what_to_set(launch):
    done, seen = launch("env RANK=1 WORLD_SIZE=2")
    assert seen == []
    assert "Set MASTER_ADDR to the host of rank 0 and MASTER_PORT" in done.stderr
