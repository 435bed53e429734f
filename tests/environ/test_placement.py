"""A process works out its place from the variables of whichever launcher started it."""

import dataclasses
import os
import random
import socket

import pytest

from rankrun._base.errors import UsageError
from rankrun._environ.ancestry import Ancestor
from rankrun._environ.launchers import CONVENTIONS
from rankrun._environ.master import exchange
from rankrun._environ.placement import Placement, placement_from


def variables(text):
    return dict(word.split("=") for word in text.split())


def layout(placement):
    return dataclasses.astuple(placement)[:6]


NO_GPU = variables("CUDA_VISIBLE_DEVICES=")
TORCH = "RANK=3 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=3"
# Each is rank 3 of 6, on three nodes of two.
TWO_A_NODE = {
    "rankrun": f"{TORCH} TORCHELASTIC_RUN_ID=a RANKRUN_RUN_ID=a",
    "torchrun": f"{TORCH} TORCHELASTIC_RUN_ID=b MASTER_ADDR=outer MASTER_PORT=1234",
    "env": TORCH,
    "deepspeed": "RANK=3 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1 CROSS_SIZE=3",
    "slurm": "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu-a-[1-3] SLURM_STEP_TASKS_PER_NODE=2(x3) "
    "SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_GTIDS=2,3 PMI_RANK=3 PMI_SIZE=6",
    "openmpi": "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_UNIVERSE_SIZE=8 PMIX_RANK=3",
    "mpich": "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
    "mvapich": "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_LOCAL_RANK=1 "
    "MV2_COMM_WORLD_LOCAL_SIZE=2",
    "pals": "PALS_RANKID=3 PMI_RANK=3 PMI_SIZE=6 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_NODEID=1",
    "jsrun": "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=1 "
    "JSM_NAMESPACE_LOCAL_SIZE=2",
    "flux": "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=6 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=3",
    "pbs": "PBS_VNODENUM=3 PBS_NP=6 PBS_NUM_PPN=2 PBS_NODENUM=1 PBS_TASKNUM=5",
}
# Each is rank 1 of 3, alone on its node.
ONE_A_NODE = {
    "pmi": "PMI_RANK=1 PMI_SIZE=3",
    "pmix": "PMIX_RANK=1 WORLD_SIZE=3",
    "kubeflow": "RANK=1 WORLD_SIZE=24 PET_NODE_RANK=1 PET_NNODES=3 PET_MASTER_ADDR=pod-0 "
    "PET_MASTER_PORT=23456",
    "kubernetes": "JOB_COMPLETION_INDEX=1 WORLD_SIZE=3",
    "sagemaker": 'SM_CURRENT_HOST=algo-2 SM_HOSTS=["algo-1","algo-2","algo-3"]',
}
ENVS = {name: variables(text) | NO_GPU for name, text in (TWO_A_NODE | ONE_A_NODE).items()}


@pytest.mark.parametrize("launcher", [row.launcher for row in CONVENTIONS])
def test_each_launcher(launcher):
    placement = placement_from(ENVS[launcher])
    assert placement.launcher == launcher
    assert layout(placement) == ((3, 6, 1, 2, 1, 3) if launcher in TWO_A_NODE else (1, 3, 0, 1, 1, 3))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "RANK=3",
        "RANK= WORLD_SIZE=",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=6",
        "PBS_VNODENUM=0 PBS_NP=6 PBS_TASKNUM=1",
        "NSLOTS=8 NHOSTS=2 SGE_TASK_ID=3",
        "JOB_COMPLETION_INDEX=2",
    ],
)
def test_a_plain_process_or_job_script_is_alone(text):
    assert placement_from(variables(text) | NO_GPU) == Placement(
        0, 1, 0, 1, 0, 1, None, "127.0.0.1", None, None
    )


def test_torchrun_inside_a_rank_of_rankrun():
    assert placement_from(ENVS["rankrun"] | ENVS["torchrun"]).launcher == "torchrun"


@pytest.mark.parametrize("inner", ["rankrun", "torchrun", "openmpi", "mpich"])
def test_with_no_ancestors_slurm_is_the_outer_launcher(inner):
    assert placement_from(ENVS["slurm"] | ENVS[inner]).launcher == inner


@pytest.mark.parametrize("outer", ["rankrun", "torchrun", "slurm", "openmpi", "mpich"])
@pytest.mark.parametrize("inner", ["torchrun", "openmpi", "mpich"])
def test_the_launcher_whose_variables_are_newest_wins(outer, inner):
    env = ENVS[outer] | ENVS[inner]
    ancestors = [Ancestor("python", env), Ancestor("sh", env), Ancestor("launch", ENVS[outer])]
    assert placement_from(env, ancestors).launcher == inner


@pytest.mark.parametrize(
    ("daemon", "inner"), [("slurmstepd", "slurm"), ("orted", "openmpi"), ("hydra_pmi_proxy", "mpich")]
)
def test_a_remote_daemon_shows_its_launcher_and_the_outer_master_is_dropped(daemon, inner):
    env = ENVS["torchrun"] | ENVS[inner]
    assert placement_from(env, [Ancestor("python", env), Ancestor(daemon, {})]) == placement_from(ENVS[inner])


@pytest.mark.parametrize(
    ("numbers", "nodes"),
    [((4, 6, 1, 2), (1, 3)), ((2, 3, 2, 3), (0, 1)), ((1, 6, 1, 4), (0, None)), ((5, 7, 1, 3), (None, None))],
    ids=["cyclic", "one node", "first of uneven", "uneven"],
)
def test_nodes_are_worked_out_where_the_launcher_is_silent(numbers, nodes):
    names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    assert layout(placement_from(dict(zip(names, map(str, numbers), strict=True)))) == numbers + nodes


@pytest.mark.parametrize(
    ("launcher", "extra", "master"),
    [
        ("torchrun", "", ("outer", 1234)),
        ("slurm", "MASTER_PORT=99", ("gpu-a-1", 99)),
        ("slurm", "MASTER_ADDR=m SLURM_STEP_RESV_PORTS=12000-12003", ("m", 12000)),
        ("mpich", "", (None, None)),
        ("mpich", "MPI_LOCALNRANKS=6 MPI_LOCALRANKID=3", ("127.0.0.1", None)),
        ("openmpi", "MASTER_ADDR=m MASTER_PORT=99", ("m", 99)),
        ("kubeflow", "", ("pod-0", 23456)),
        ("sagemaker", "", ("algo-1", None)),
    ],
)
def test_the_master(launcher, extra, master):
    placement = placement_from(ENVS[launcher] | variables(extra))
    assert (placement.master_addr, placement.master_port) == master


@pytest.mark.parametrize(
    ("launcher", "extra", "device"),
    [
        ("slurm", "CUDA_VISIBLE_DEVICES=4,6", 1),
        ("slurm", "CUDA_VISIBLE_DEVICES=6", 0),
        ("slurm", "", None),
        ("rankrun", "CUDA_VISIBLE_DEVICES=2,3", 1),
        ("torchrun", "CUDA_VISIBLE_DEVICES=0,1,2", 1),
    ],
)
def test_the_device_is_an_index_among_the_visible(launcher, extra, device):
    assert placement_from(ENVS[launcher] | variables(extra)).device == device


@pytest.mark.parametrize(
    ("launcher", "change", "named"),
    [
        ("torchrun", "RANK=6", "RANK=6 WORLD_SIZE=6"),
        ("torchrun", "RANK=-1", "RANK=-1"),
        ("torchrun", "WORLD_SIZE=0", "WORLD_SIZE=0"),
        ("torchrun", "LOCAL_RANK=2", "LOCAL_RANK=2 LOCAL_WORLD_SIZE=2"),
        ("torchrun", "LOCAL_WORLD_SIZE=8", "LOCAL_WORLD_SIZE=8 WORLD_SIZE=6"),
        ("torchrun", "GROUP_RANK=3", "GROUP_RANK=3 GROUP_WORLD_SIZE=3"),
        ("torchrun", "MASTER_PORT=70000", "MASTER_PORT=70000"),
        ("pmix", "WORLD_SIZE=", "PMIX_RANK=1 WORLD_SIZE"),
        ("sagemaker", "SM_HOSTS=algo-1", "SM_HOSTS=algo-1"),
        ("sagemaker", "SM_CURRENT_HOST=x", "SM_CURRENT_HOST=x SM_HOSTS"),
    ],
)
def test_bad_variables_are_named(launcher, change, named):
    with pytest.raises(UsageError) as caught:
        placement_from(ENVS[launcher] | variables(change))
    assert all(name in str(caught.value) for name in named.split())


def test_any_mixture_gives_a_consistent_place_or_an_error():
    rng = random.Random(5)
    values = ["", "0", "1", "2", "3", "6", "12", "-1", "x", "1.5", "[", "\udcff", "9" * 5000]
    placed = 0
    for _ in range(5000):
        env = rng.choice(list(ENVS.values())) | rng.choice(list(ENVS.values()))
        env |= {name: rng.choice(values) for name in rng.sample(list(env), 2)}
        try:
            place = placement_from(env)
        except UsageError as error:
            assert any(name in str(error) for name in env)
            continue
        placed += 1
        assert 0 <= place.rank < place.world_size
        assert place.local_size is None or place.local_rank < place.local_size <= place.world_size
        assert None in (place.node_rank, place.node_count) or place.node_rank < place.node_count
    assert placed > 1000


@pytest.mark.parametrize(
    ("launcher", "cure"), [("mpich", "-genv MASTER_ADDR"), ("kubernetes", "export MASTER_ADDR=")]
)
def test_with_no_way_to_exchange_the_cure_is_given(launcher, cure):
    with pytest.raises(UsageError, match=cure):
        exchange(placement_from(ENVS[launcher]), ENVS[launcher], None, 5)


def test_a_descriptor_that_is_not_the_launchers_is_left_alone(tmp_path):
    with open(tmp_path / "data", "wb") as file:
        env = ENVS["mpich"] | {"PMI_FD": str(file.fileno())}
        with pytest.raises(UsageError, match="PMI_FD names no open socket"):
            exchange(placement_from(env), env, None, 5)
        assert os.fstat(file.fileno()).st_size == 0


def test_a_silent_launcher_is_given_up_on():
    ours, launchers = socket.socketpair()
    with ours, launchers:
        env = ENVS["mpich"] | {"PMI_FD": str(ours.fileno())}
        with pytest.raises(TimeoutError, match=r"rank 3 waited 0\.05 s for all 6 ranks"):
            exchange(placement_from(env), env, None, 0.05)


def test_a_lone_rank_needs_no_launcher():
    assert exchange(placement_from({}), {}, "host:1", 5) == "host:1"


@pytest.mark.parametrize(
    "nodes", [[(0, 3), (1, 4), (2, 5)], [(0, 1), (2, 3), (4, 5)]], ids=["turns", "blocks"]
)
def test_open_mpi_5_shows_its_layout_only_by_its_folders(tmp_path, nodes):
    """A stand-in for the variables and session folders of Open MPI 5.0.11."""
    for node_rank, ranks in enumerate(nodes):
        folders = [tmp_path / f"prted.{node_rank}/1/{rank}" for rank in ranks]
        for folder in folders:
            folder.mkdir(parents=True)
        for local_rank, folder in enumerate(folders):
            world = {"RANK": folder.name, "SIZE": 6, "LOCAL_RANK": local_rank, "LOCAL_SIZE": 2}
            env = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in world.items()}
            place = placement_from(env | {"OMPI_FILE_LOCATION": str(folder)})
            assert (place.node_rank, place.node_count) == (node_rank, 3)
