"""What infer_init_method makes of each launcher's variables. Nothing is started."""

import json
import os
import re
import socket
from argparse import Namespace
from unittest import mock

import pytest

from rankrun._driver.api import Outcome
from rankrun._driver.evidence import Blame, RankState
from rankrun._model.ranks import RankSpec
from rankrun._model.report import FORMAT, Cause, Report
from rankrun.compat._fairseq.fields import Fields
from rankrun.compat._fairseq.spawn import _renumbered, process_count
from rankrun.compat.fairseq import call_main, distributed_init, infer_init_method

TORCHRUN = "MASTER_ADDR=m MASTER_PORT=29500 WORLD_SIZE=8 RANK=5"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_UNIVERSE_SIZE=64"
JOB = (
    "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=gpu-a-[01-04] SLURM_NNODES=4 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=2(x4)"
)
STEP = f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu-a-[02-03] SLURM_NODEID=1"
SEVERAL = f"{STEP} SLURM_STEP_TASKS_PER_NODE=1,2 SLURM_PROCID=2 SLURM_LOCALID=1"
ONE_EACH = f"{STEP} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_LOCALID=0"
WRAPPED = "SLURM_JOB_NODELIST=n[1-2] SLURM_NNODES=2 SLURM_NODEID=1"
GPUS = "CUDA_VISIBLE_DEVICES=0,1,2,3"


@pytest.fixture(autouse=True)
def nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rankrun.compat._fairseq.infer._reserved_port", lambda pid: 4321)
    with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""}, clear=True):
        yield


def inferred(variables="", force=False, **fields):
    """The method, world size, rank, device, and how many processes to spawn."""
    os.environ.update(word.split("=") for word in variables.split())
    cfg = Namespace(**{f"distributed_{name}": value for name, value in fields.items()})
    assert infer_init_method(cfg, force) is None
    procs = None if cfg.distributed_no_spawn else getattr(cfg, "distributed_num_procs", 0)
    return cfg.distributed_init_method, cfg.distributed_world_size, cfg.distributed_rank, cfg.device_id, procs


@pytest.mark.parametrize(
    ("variables", "fields", "expected"),
    [
        ("", {}, (None, 1, 0, 0, 0)),
        ("", {"force": True}, ("tcp://localhost:4321", 1, 0, 0, 1)),
        ("", {"world_size": 3, "port": -1}, ("tcp://localhost:4321", 3, 0, 0, 3)),
        (GPUS, {}, ("tcp://localhost:4321", 4, 0, 0, 4)),
        (GPUS, {"world_size": 1}, (None, 1, 0, 0, 0)),
        (GPUS, {"port": 99, "force": True}, ("tcp://localhost:99", 4, 0, 0, 4)),
        (TORCHRUN, {"init_method": "file:///x"}, ("file:///x", 1, 0, 0, 0)),
        (TORCHRUN, {}, ("env://", 8, 5, 0, None)),
        (f"{TORCHRUN} LOCAL_RANK=2", {"world_size": 1}, ("env://", 8, 5, 2, None)),
        (f"{TORCHRUN} WORLD_SIZE=2 RANK=1 LOCAL_RANK=3 {GPUS}", {}, ("env://", 2, 1, 3, None)),
        (f"{TORCHRUN} {GPUS}", {}, ("env://", 8, 5, 1, None)),
        (f"{TORCHRUN} {OPEN_MPI} {SEVERAL}", {}, ("env://", 8, 5, 0, None)),
        (f"{OPEN_MPI} {SEVERAL} MASTER_ADDR=m MASTER_PORT=12", {}, ("tcp://m:12", 4, 3, 1, None)),
        (f"{OPEN_MPI} PMIX_RANK=3", {}, ("env://", 4, 3, 1, None)),
        (SEVERAL, {"port": "123"}, ("tcp://gpu-a-02:123", 3, 2, 1, None)),
        (SEVERAL, {"world_size": 3}, ("tcp://gpu-a-02:20679", 3, 2, 1, None)),
        (ONE_EACH, {"port": 123}, ("tcp://gpu-a-02:123", 2, 1, 0, 1)),
        (ONE_EACH, {"port": 123, "world_size": 6}, ("tcp://gpu-a-02:123", 6, 3, 0, 3)),
        (f"{ONE_EACH} {GPUS}", {"port": 123}, ("tcp://gpu-a-02:123", 8, 4, 0, 4)),
        (f"{WRAPPED} SLURM_NTASKS=2 {GPUS}", {"port": 123}, ("tcp://n1:123", 8, 4, 0, 4)),
        (f"{WRAPPED} SLURM_NTASKS_PER_NODE=2 SLURM_PROCID=3", {"port": 123}, ("tcp://n1:123", 4, 3, 1, None)),
        (f"{JOB} SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0", {}, (None, 1, 0, 0, 0)),  # an sbatch script
        (JOB, {"world_size": 2}, ("tcp://localhost:4321", 2, 0, 0, 2)),  # an salloc shell
    ],
)
def test_the_fields(variables, fields, expected):
    assert inferred(variables, **fields) == expected


@pytest.mark.parametrize(
    ("variables", "fields", "expected"),
    [
        (f"{OPEN_MPI} MASTER_ADDR=m", {}, ("tcp://first:10000", 4, 3, 1, None)),
        (SEVERAL, {"port": 123}, ("tcp://first:123", 3, 2, 1, None)),
        ("RANK=1 WORLD_SIZE=2", {}, ("tcp://first:10000", 2, 1, 0, None)),
        ("", {"world_size": 4}, ("tcp://first:10000", 4, 2, 0, 2)),
        ("", {}, (None, 1, 0, 0, 0)),
    ],
)
def test_a_node_map_supplies_the_master(tmp_path, variables, fields, expected):
    (tmp_path / "node_to_rank.json").write_text(json.dumps({socket.gethostname(): 1, "first": 0}))
    assert inferred(variables, **fields) == expected
    assert os.environ.get("MASTER_ADDR") == (expected[0] and "first")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("{", "cannot be read as JSON"),
        ('["a"]', 'holds ["a"]'),
        ('{"a": 0, "b": "1"}', '"b": "1"'),
        ('{"a": 0, "b": 0}', '"b": 0'),
        ('{"a": 1}', '"a": 1'),
        ('{"": 0}', '"": 0'),
    ],
)
def test_a_bad_node_map_is_named(tmp_path, content, named):
    (tmp_path / "node_to_rank.json").write_text(content)
    with pytest.raises(ValueError, match=f"node_to_rank.json .*{re.escape(named)}"):
        inferred(OPEN_MPI)


@pytest.mark.parametrize(
    ("variables", "fields", "error", "named"),
    [
        (GPUS, {"world_size": 5}, AssertionError, "has 4 GPUs"),
        (SEVERAL, {"world_size": 8}, AssertionError, "make 3 ranks"),
        (ONE_EACH, {"world_size": 3}, AssertionError, "make 2 ranks"),
        (f"{WRAPPED} SLURM_NTASKS=3", {}, AssertionError, "SLURM_NTASKS=3"),
        (OPEN_MPI, {}, ValueError, "MASTER_ADDR"),
        (f"{TORCHRUN} RANK=x", {}, ValueError, "RANK=x"),
        (f"{TORCHRUN} RANK=8", {}, ValueError, "RANK=8 and WORLD_SIZE=8 contradict"),
        (SEVERAL, {"port": "http"}, ValueError, "distributed_port"),
        ("", {"world_size": 0}, ValueError, "distributed_world_size"),
    ],
)
def test_what_cannot_work_is_named(variables, fields, error, named):
    with pytest.raises(error, match=named):
        inferred(variables, **fields)


def test_a_port_alone_leaves_the_run_undistributed():
    with pytest.warns(UserWarning, match="not distributed"):
        assert inferred(world_size=2, port=123)[0] is None


def spawned(variables, method, count, rank=0, cpu=False):
    os.environ.update(word.split("=") for word in variables.split())
    fields = {"init_method": method, "num_procs": count, "rank": rank, "world_size": 6}
    return process_count(Fields(Namespace(cpu=cpu, **{f"distributed_{it}": fields[it] for it in fields})))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("", "tcp://127.0.0.1:1", 1), 6),
        (("", "tcp://[::1]:1", 1), 6),
        (("MASTER_ADDR=localhost", "env://", 1), 6),
        ((GPUS, "tcp://localhost:1", 4, 0, True), 6),
        ((GPUS, "tcp://localhost:1", 4), 4),
        (("", "file:///x", 3), 3),
        (("", "tcp://node1:1", 1, 2), 1),
        (("MASTER_ADDR=node1", "env://", 1, 2), 1),
        ((SEVERAL, "file:///x", 1, 2), 1),
    ],
)
def test_the_configs_own_count_does_not_hold_back_a_world_on_cpu(given, expected):
    assert spawned(*given) == expected


def test_a_wait_for_other_machines_is_announced():
    with pytest.warns(UserWarning, match="starts 1 of 6 ranks.*distributed_num_procs to 6"):
        assert spawned("", "tcp://node1:1", 1) == 1


@pytest.mark.parametrize(("layers", "suffix"), [(0, "-mine"), (1, "-rank-3")])
def test_base_layers_give_each_rank_its_own_checkpoint(layers, suffix):
    cfg = Namespace(model=Namespace(base_layers=layers), checkpoint=Namespace(checkpoint_suffix="-mine"))
    Fields(cfg).take_rank(3)
    assert cfg.checkpoint.checkpoint_suffix == suffix


def test_without_a_method():
    calls = []
    cfg = Namespace(distributed_training=Namespace(), common=Namespace(tpu=False))
    call_main(cfg, lambda *args, **kwargs: calls.append((args, kwargs)), seed=1)
    assert calls == [((cfg,), {"seed": 1})]
    assert cfg.distributed_training.distributed_rank == 0
    with pytest.raises(ValueError, match="distributed_init_method"):
        distributed_init(cfg)


@pytest.mark.parametrize(
    "field", [{"tpu": True}, {"pipeline_model_parallel": True}, {"model_parallel_size": 2}]
)
def test_what_is_not_supported_is_refused_by_name(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        call_main(Namespace(**field), pytest.fail)


def test_a_failure_keeps_its_grammar_in_the_whole_worlds_numbers():
    cause = Cause([0, 1], "node2", "was killed by SIGKILL", "", "signal")
    ranks = [RankState(RankSpec(rank, rank, 2, 0, "node2")).report(None) for rank in (0, 1)]
    local = Outcome(
        Report(FORMAT, "failed", 137, [cause], ranks, []), "", b"", [Blame(cause, "were killed by SIGKILL")]
    )
    whole = _renumbered(local, 2)
    assert "ranks 2-3 on node2 were killed by SIGKILL" in whole.text
    assert whole.report.causes[0].ranks == [rank.rank for rank in whole.report.ranks] == [2, 3]
