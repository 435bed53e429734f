"""What a node says when the others cannot come, above all for the usual mistakes in a batch script."""

import os

import pytest
from support.running import RANKRUN

from rankrun._driver.join.advice import why_nobody_comes
from rankrun._model.options import Options
from rankrun._plan.layout import make_plan

RANK = "import os; print('rank', os.environ['RANK'])"
C10D = "--nnodes 2 --rdzv_id 7 --rdzv_backend c10d --rdzv_endpoint"
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b"}


def step(hosts="a,b", tasks="1(x2)", pid=None):
    layout = {"SLURM_STEP_NODELIST": hosts, "SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_STEP_ID": "0"}
    place = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    return ALLOCATION | layout | place | {"SLURM_TASK_PID": str(pid or os.getpid())}


@pytest.mark.parametrize(
    ("env", "nodes", "host", "words", "is_certain"),
    [
        (step(), "2", "localhost", "Name a in --rdzv-endpoint", True),
        (step(), "1:2", "localhost", "Name a in --rdzv-endpoint", False),  # each may run alone
        (step(pid=os.getppid()), "2", "localhost", "Name a in", False),  # the task may start another
        (step(tasks="2(x2)"), "2", "localhost", "Only nodes on", False),  # a job on each machine
        (step("a", "1"), "2", "a", "this srun has started 1", False),
        (ALLOCATION, "2", "a", "put srun before", False),
        (ALLOCATION, "3", "a", "the Slurm job has 2", False),
        ({}, "2", "127.0.0.1", "Only nodes on", False),
    ],
)
def test_a_mistake_is_certain_only_if_nothing_else_could_start_a_node(env, nodes, host, words, is_certain):
    plan = make_plan(Options(nnodes=nodes, rdzv_backend="c10d", rdzv_endpoint=host), {})
    advice = why_nobody_comes(plan, env, is_alone=True)
    assert (words in advice.text, advice.is_certain) == (True, is_certain), advice


@pytest.mark.parametrize("env", [step(), {}, step(tasks="nonsense") | {"SLURM_JOB_NODELIST": "a["}])
def test_a_node_that_is_merely_late_gets_no_advice(env):
    plan = make_plan(Options(nnodes="2", rdzv_backend="c10d", rdzv_endpoint="a"), {})
    assert why_nobody_comes(plan, env, is_alone=True).text == ""


@pytest.fixture
def sbatch(cli, lab):
    """Runs a line in a batch script on two nodes, with `$R` for rankrun. Gives the job and its output."""

    def start(line):
        cli.write(RANK, "rank.py")
        script = cli.write(f"#!/bin/bash\nR={RANKRUN[0]}\n{line}\n", "job.sh")
        words = ["--wait", "--nodelist=node[1-2]", "-N2", "-n2", "--output=out", script]
        (cli.folder / "out").touch()
        return cli.start(*words, command=["sbatch"], prefix=lab.command("login", [])), cli.folder / "out"

    return start


@pytest.mark.slow
def test_a_missing_srun_gets_a_note_and_the_other_node_may_still_come(sbatch):
    line = f"$R {C10D} node1:29500 rank.py"
    noted = "until grep -q 'put srun before' out; do sleep 0.1; done"
    job, out = sbatch(f"{line} &\n{noted}\nsrun -N1 -n1 -w node2 {line}\nwait $!")
    job.wait().ok()
    assert all(words in out.read_text() for words in ("runs only on node1", "rank 0", "rank 1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"srun $R {C10D} localhost:29500 rank.py", "Name node1 in --rdzv-endpoint"),
        ('srun bash -c "$R --nnodes 2 --node_rank \\$SLURM_NODEID rank.py"', "Name node1 in --master-addr"),
        (
            "srun $R --nnodes 2 --node_rank $SLURM_NODEID --master_addr node1 rank.py",
            "fills in $SLURM_NODEID",
        ),
    ],
)
def test_nodes_of_srun_that_can_never_meet_all_end_with_the_cure(sbatch, line, words):
    job, out = sbatch(line)
    assert job.wait().returncode == 125
    reports = [line for line in out.read_text().splitlines() if "job failed" in line]
    assert [words in report for report in reports] == [True, True], out.read_text()


@pytest.mark.slow
def test_a_second_node_rank_0_started_by_hand_ends_and_can_be_started_again(cli, lab):
    def start(host, node_rank):
        words = ("--nnodes=2", f"--node-rank={node_rank}", "--master-addr=node1", "-c", RANK)
        return cli.start(*words, prefix=lab.command(host, []))

    first, second = start("node1", 0), start("node2", 0).wait()
    assert second.returncode == 125 and "node rank 0 is taken by node1" in second.stderr, second
    first.wait_for("turned 'node2' away")
    assert start("node2", 1).wait().ok().lines == ["rank 1"]
    assert first.wait().ok().lines == ["rank 0"]
