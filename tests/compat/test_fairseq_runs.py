"""call_main and distributed_init form real gloo groups."""

import json
import shlex
import sys

import pytest

pytestmark = pytest.mark.torch
TRAIN = [sys.executable, "fairseq_train.py"]


@pytest.fixture(autouse=True)
def in_folder(programs):
    programs("fairseq_train.py")


def seen(folder):
    """Each rank's host, device and sum."""
    return [tuple(json.loads(file.read_text())) for file in sorted(folder.glob("seen-*"))]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["", "distributed_init_method=file://{}/store"])
def test_it_spawns_the_world_here(cli, tmp_path, method):
    fields = ["distributed_world_size=3", "distributed_num_procs=1"]  # as fairseq's config has it on CPU
    done = cli.run(*fields, *method.format(tmp_path).split(), command=TRAIN).ok()
    assert done.stdout.count("INFO:train:done") == 1  # rank 0's
    assert [place[1:] for place in seen(tmp_path)] == [(0, 6), (1, 6), (2, 6)]


@pytest.mark.slow
def test_a_spawned_ranks_error_reaches_the_parent(cli):
    source = """
        from argparse import Namespace
        import rankrun
        from rankrun.compat.fairseq import call_main, infer_init_method

        def train(cfg):
            import torch.distributed as dist
            if cfg.distributed_training.distributed_rank == 1:
                raise KeyError("no such label")
            dist.barrier()

        cfg = Namespace(distributed_training=Namespace(distributed_world_size=2, distributed_backend="nccl"))
        infer_init_method(cfg.distributed_training)
        try:
            call_main(cfg, train)
        except rankrun.JobFailed as failure:
            [cause] = failure.report.causes
            print(cause.ranks, "in train" in cause.traceback, repr(failure.__cause__))
    """
    assert cli.python(cli.write(source)).ok().stdout == "[1] True KeyError('no such label')\n"


@pytest.mark.parametrize("method", ["None", "f'file://{os.getcwd()}/store'"])
def test_distributed_init_follows_the_launcher(cli, method):
    source = f"""
        import os
        from argparse import Namespace
        import torch.distributed as dist
        from rankrun.compat.fairseq import distributed_init

        cfg = Namespace(distributed_init_method={method})
        print(distributed_init(cfg), cfg.distributed_world_size, dist.get_backend(), distributed_init(cfg))
    """
    done = cli.run("-n", "2", cli.write(source)).ok()
    assert done.lines == ["0 2 gloo 0", "1 2 gloo 1"]
    assert "exists already" in done.stderr


OPEN_MPI = "mpirun.openmpi --mca oob_tcp_if_include eth0 --host node2,node1"
TORCHRUN = f"ssh node1 cd $PWD \\&\\& {shlex.quote(sys.executable)} -m torch.distributed.run --no-python"


@pytest.mark.parametrize(
    ("launcher", "fields", "places"),
    [
        ("srun -w node[1-2] -n3 -m cyclic", "", "node1:0 node2:0 node1:1"),
        ("srun -w node[1-2]", "distributed_world_size=4", "node1:0 node1:1 node2:0 node2:1"),
        (OPEN_MPI, "", "node2:0 node1:0"),
        (f"""echo '{{"node2": 0, "node1": 1}}' > node_to_rank.json; {OPEN_MPI}""", "", "node2:0 node1:0"),
        (f"{TORCHRUN} --nproc-per-node 2", "", "node1:0 node1:1"),
    ],
    ids=["srun", "srun-spawning", "openmpi", "node-map", "torchrun"],
)
def test_on_the_cluster(cluster, tmp_path, launcher, fields, places):
    command = f"{launcher} {shlex.join(TRAIN)} {fields}"
    with cluster.own_name_on_loopback(*cluster.nodes):
        done = cluster.run("login", ["sh", "-c", command], cwd=tmp_path, timeout=100)
    assert done.returncode == 0, done.stderr
    count = len(places.split())
    assert [f"{host}:{device}" for host, device, _ in seen(tmp_path)] == places.split()
    assert {total for _, _, total in seen(tmp_path)} == {count * (count + 1) // 2}


def test_a_failure_has_its_rank_in_the_whole_world(cluster, cli, tmp_path):
    """Each node is started by hand, over ssh, and finds its place in the node map."""
    (tmp_path / "node_to_rank.json").write_text('{"node1": 0, "node2": 1}')
    command = f"cd {shlex.quote(str(tmp_path))} && {shlex.join(TRAIN)} distributed_world_size=4 culprit=3"
    login = cluster.command("login", ["ssh"])
    first, second = [cli.start(node, command, command=login) for node in ("node1", "node2")]
    assert "Root cause: rank 3 on node2 raised KeyError" in second.wait().stderr
    assert (first.wait().returncode, second.wait().returncode) == (1, 1)
