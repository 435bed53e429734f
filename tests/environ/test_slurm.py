"""What Slurm's variables say of an allocation and a task. No Slurm is needed."""

import os
import random

import pytest
from support import fuzzers

from rankrun._base.errors import UsageError
from rankrun._environ import hostlist, slurm, slurm_gpus
from rankrun._plan.slurm_tasks import host_list


def variables(text):
    return {"SLURM_" + name: value for name, value in (word.split("=") for word in text.split())}


SALLOC = variables("JOB_ID=31 JOB_NODELIST=n[1-3] JOB_NUM_NODES=3 NTASKS=6 TASKS_PER_NODE=4,1(x2)")
SBATCH = SALLOC | variables("PROCID=0 LOCALID=0 NODEID=0 GTIDS=0")
# The last task of `srun --preserve-env -w n[2-3] -n3 -m cyclic`.
SRUN = SALLOC | variables(
    "STEP_ID=2 STEP_NODELIST=n[2-3] STEP_NUM_NODES=2 STEP_NUM_TASKS=3 STEP_TASKS_PER_NODE=2,1 "
    "PROCID=2 LOCALID=1 NODEID=0 GTIDS=0,2"
)


@pytest.mark.parametrize("env", [{}, variables("JOB_ID=31"), variables("CONF=/etc/slurm.conf")])
def test_outside_an_allocation(env):
    assert slurm.allocation(env) is None
    assert slurm.step(env) is None


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        (SALLOC, "salloc"),
        (SBATCH, "sbatch"),
        (SBATCH | variables("STEP_ID=4294967290"), "salloc"),
        (SBATCH | variables("STEPID=-6"), "salloc"),
    ],
)
def test_a_script_or_shell_is_not_a_task(env, kind):
    assert slurm.allocation(env) == ("31", ("n1", "n2", "n3"), (4, 1, 1), True, kind)
    assert slurm.step(env) is None


def test_no_task_count_requested():
    assert not slurm.allocation(SBATCH | variables("NTASKS=")).tasks_requested


def test_a_task_is_described_by_its_step():
    assert slurm.step(SRUN)[:-1] == ("31", 2, ("n2", "n3"), (2, 1), 2, 1, 0, (0, 2), "n2")
    assert slurm.allocation(SRUN) == ("31", ("n2", "n3"), (2, 1), True, "srun")


def test_blocks_are_assumed_without_the_list_of_ranks():
    assert slurm.step(SRUN | variables("GTIDS= PROCID=1")).node_ranks == (0, 1)


def test_rank_0_of_an_arbitrary_layout_could_be_anywhere():
    assert slurm.step(SRUN | variables("DISTRIBUTION=arbitrary")).master_host is None


def test_neighbouring_steps_get_different_ports():
    steps = [variables(f"JOB_ID={job} STEP_ID={step}") for job in range(9000, 9020) for step in range(20)]
    ports = {slurm.step(SRUN | step).master_port for step in steps}
    assert len(ports) == len(steps)
    assert all(1024 <= port < 32768 for port in ports)


def test_a_reserved_port_is_preferred():
    assert slurm.step(SRUN | variables("STEP_RESV_PORTS=12008-12009")).master_port == 12008


@pytest.mark.parametrize(
    ("env", "change", "named"),
    [
        (SBATCH, "JOB_NUM_NODES=2", "JOB_NODELIST JOB_NUM_NODES=2"),
        (SBATCH, "NTASKS=7", "TASKS_PER_NODE NTASKS=7"),
        (SBATCH, "TASKS_PER_NODE=3(x2)", "TASKS_PER_NODE JOB_NODELIST"),
        (SBATCH, "TASKS_PER_NODE=1(x999999999999)", "TASKS_PER_NODE JOB_NODELIST"),
        (SBATCH, "TASKS_PER_NODE=2(x3", "TASKS_PER_NODE"),
        (SBATCH, "TASKS_PER_NODE=", "TASKS_PER_NODE"),
        (SBATCH, "JOB_NODELIST=n[3-1]", "JOB_NODELIST"),
        (SRUN, "PROCID=3", "PROCID=3 STEP_TASKS_PER_NODE"),
        (SRUN, "PROCID=1", "PROCID=1 GTIDS"),
        (SRUN, "PROCID=x", "PROCID=x"),
        (SRUN, "NODEID=2", "NODEID=2 STEP_NODELIST"),
        (SRUN, "LOCALID=2", "LOCALID=2 STEP_TASKS_PER_NODE"),
        (SRUN, "GTIDS=2", "GTIDS=2 STEP_TASKS_PER_NODE"),
        (SRUN, "STEP_NUM_TASKS=4", "STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE"),
        (SRUN, "STEP_NODELIST=", "STEP_ID STEP_NODELIST"),
    ],
)
def test_bad_variables_are_named(env, change, named):
    with pytest.raises(UsageError) as caught:
        (slurm.step if env is SRUN else slurm.allocation)(env | variables(change))
    for name in named.split():
        assert f"SLURM_{name}" in str(caught.value)


def test_any_values_give_a_consistent_layout_or_an_error():
    rng = random.Random(4)
    values = ["", "0", "1", "2", "-1", "x", ",", " ", "1,2", "2(x2)", "(x", "n[", "9" * 5000, *SRUN.values()]
    steps = 0
    for _ in range(5000):
        env = rng.choice([SBATCH, SRUN]) | {name: rng.choice(values) for name in rng.sample(list(SRUN), 2)}
        try:
            allocation, step = slurm.allocation(env), slurm.step(env)
        except UsageError as error:
            assert "SLURM_" in str(error)
            continue
        assert allocation is None or len(allocation.hosts) == len(allocation.tasks)
        if step:
            steps += 1
            assert step.node_ranks[step.local_rank] == step.rank < sum(step.tasks)
            assert len(step.node_ranks) == step.tasks[step.node_index]
    assert steps > 100


@pytest.fixture
def controller(tmp_path, monkeypatch):
    """A stand-in for scontrol, with the lines that it prints for two tasks of an array."""
    (tmp_path / "scontrol").write_text("""#!/bin/sh
cat <<END
JobId=31 ArrayJobId=31 ArrayTaskId=1 JobName=a
   JOB_GRES=gpu:12
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),shard:8(0/4,4/4),gpu:1g.5gb:3(IDX:3-5)
     Nodes=n3 CPU_IDs=0-7 Mem=0 GRES=gpu:2(IDX:0-1)
     Nodes=n4 CPU_IDs=0-7 Mem=0 GRES=

JobId=310 ArrayJobId=31 ArrayTaskId=0 JobName=a
     Nodes=n[3,9] CPU_IDs=8-15 Mem=0 GRES=gpu:6(IDX:2-7)
END
""")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    yield
    slurm_gpus.by_host.cache_clear()


def test_gpus_of_all_types_count_and_only_the_jobs_own(controller):
    assert slurm_gpus.by_host("31") == {"n1": 5, "n2": 5, "n3": 2, "n4": 0}


@pytest.mark.parametrize(
    ("changes", "tasks"),
    [
        ("NTASKS=24 TASKS_PER_NODE=22,1(x2) NTASKS_PER_NODE=8", (8, 8, 8)),
        ("NTASKS=20 TASKS_PER_NODE=18,1(x2) NTASKS_PER_NODE=8", (8, 8, 4)),
        ("NTASKS= TASKS_PER_NODE=64(x3) NTASKS_PER_NODE=8", (8, 8, 8)),
        ("NTASKS_PER_NODE=1", (4, 1, 1)),  # inherited, since it leaves no room for six tasks
        ("NTASKS=12 TASKS_PER_NODE=4(x3) GPUS_PER_TASK=1", (5, 5, 2)),
        ("NTASKS=12 TASKS_PER_NODE=4(x3) GPUS_PER_TASK=a100:1 NTASKS_PER_NODE=8", (5, 5, 2)),
        ("NTASKS=5 TASKS_PER_NODE=3,1(x2) TRES_PER_TASK=cpu:4,gres/gpu:2", (2, 2, 1)),
        ("NTASKS=24 TASKS_PER_NODE=8(x3) GPUS=12 NTASKS_PER_GPU=2", (10, 10, 4)),
    ],
)
def test_the_layout_keeps_to_the_stated_count_and_to_the_gpus(controller, changes, tasks):
    assert slurm.allocation(SBATCH | variables(changes)).tasks == tasks


def test_components_on_one_node_are_refused_and_another_jobs_are_ignored():
    parts = {f"{name}_HET_GROUP_{group}": value for name, value in SALLOC.items() for group in (0, 1)}
    with pytest.raises(UsageError, match=r"share a node.*--het-group=0-1"):
        slurm.allocation(SBATCH | parts)
    assert slurm.allocation(SBATCH | parts | variables("JOB_ID=40")).tasks == (4, 1, 1)


@pytest.mark.parametrize(
    "text", ["a", "n7", "n[1-3,7],login,m[08-11]", "n[9-10,011]", "n[3,1]", "r1n[1-2],r2n1"]
)
def test_hosts_are_listed_in_slurms_short_form(text):
    assert host_list(hostlist.expand(text)) == text


def test_the_limit_of_a_slurm_count():
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a", "SLURM_TASKS_PER_NODE": "1000001"}
    with pytest.raises(UsageError, match=r"SLURM_TASKS_PER_NODE=1000001 .* 1,000,000 tasks"):
        slurm.allocation(env)


def test_nonsense_is_accepted_or_refused():
    fuzzers.check("slurm")
