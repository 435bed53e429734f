"""Jobs on the test cluster recover through restarts, spare nodes and Slurm's requeue."""

import re

import pytest
from cluster.slurm import hasten, slurm, submitted
from cluster.ways import UNTIL_GO
from support.running import ROOT, Runner

# The example, held at step 60 of its first run so that the test can strike there.
HELD = f"""
import os, sys, time, rankrun
import torch, torch._dynamo
sys.path.append({str(ROOT / "examples")!r})
import resume

plain = resume.batches
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and not os.path.exists("go")

def batches(position):
    for step, batch in enumerate(plain(position), 1):
        if step == 60 and first:
            print("held", os.getpid())
            while not os.path.exists("go"):
                time.sleep(0.01)
        time.sleep(0.02 * (60 < step < 150 and first))
        yield batch

resume.batches = batches
resume.main()
"""
TRAINING = ("held.py", "--checkpoint", "run.pt")
EXAMPLE = (ROOT / "examples/resume.py", *TRAINING[1:])


def weights(text):
    return re.findall(r"final weights (\w+)", text)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("undisturbed")) as runner:
        [found] = weights(runner.run("-n", 4, *EXAMPLE).ok().stdout)
    return found


@pytest.mark.torch
def test_the_example_ends_with_the_same_weights_after_a_killed_rank(login, cli, undisturbed):
    words = ("--hosts", "node1:2,node2:2", "--max-restarts", 1, "--inject", "kill:rank=3,step=60")
    result = login(*words, *EXAMPLE).wait().ok()
    assert "rank 3 on node2 was killed by SIGKILL, injected as kill:rank=3,step=60" in result.stderr
    assert "starting after step 50" in result.stdout and weights(result.stdout) == [undisturbed]


@pytest.mark.torch
def test_and_after_a_lost_node_is_replaced_by_a_spare(login, lab, cli, undisturbed):
    cli.write(HELD, "held.py")
    words = ("--hosts", "node[1-3]:2", "--nnodes", 2, "--max-restarts", 1, "--node-timeout", 8)
    job = login(*words, "--log-dir", "logs", *TRAINING).wait_for("held", 4)
    lab.kill("node1")
    assert weights(job.wait().ok().stdout) == [undisturbed]
    report = cli.report()
    assert [(cause["kind"], cause["host"]) for cause in report["attempts"][0]["causes"]] == [
        ("node_lost", "node1")
    ]
    assert [rank["host"] for rank in report["ranks"]] == ["node2", "node2", "node3", "node3"]


@pytest.mark.torch
def test_and_after_a_real_requeue(login, lab, cli, undisturbed):
    cli.write(HELD, "held.py")
    job = login("submit", "--wait", "--nodes", 2, "--nproc-per-node", 2, "--log-dir", "logs", *TRAINING)
    job_id = submitted(job)
    job.wait_for("held", 4)
    slurm(lab, "scancel", "--batch", "--signal=USR1", job_id)  # as the time limit's warning comes
    (cli.folder / "go").touch()
    job.wait_for("requeueing")
    hasten(lab, job_id)
    result = job.wait().ok()
    saved_at = int(re.findall(r"starting after step (\d+)", result.stdout)[1])
    assert 60 <= saved_at < 200 and weights(result.stdout) == [undisturbed]
    assert "held" in next(cli.folder.glob("logs/earlier/*/rank-0.log")).read_text()


@pytest.mark.torch
def test_and_after_an_injected_preemption_which_the_requeued_job_is_spared(login, lab, undisturbed):
    job = login(
        "submit", "--wait", "--nodes", 2, "--nproc-per-node", 2, "--inject=preempt:rank=2,step=60", *EXAMPLE
    )
    job_id = submitted(job)
    job.wait_for("requeueing")
    hasten(lab, job_id)
    result = job.wait().ok()
    assert re.findall(r"starting after step (\d+)", result.stdout) == ["0", "61"]
    assert weights(result.stdout) == [undisturbed]


def test_an_elastic_job_goes_on_with_fewer_hosts_and_then_says_who_is_missing(login, lab, cli):
    words = ("--hosts", "node[1-3]", "--nnodes", "2:3", "--max-restarts", 5, "--node-timeout", 5)
    job = login(*words, "--rdzv-conf", "join_timeout=15", "--log-dir", "logs", "-c", UNTIL_GO)
    job.wait_for("attempt 0 of 3", 3)
    lab.kill("node2")
    job.wait_for("attempt 1 of 2", 2)
    lab.kill("node3")
    assert job.wait().returncode == 125
    causes = cli.report()["causes"]
    assert {cause["kind"] for cause in causes} == {"start"}
    assert sorted(rank for cause in causes for rank in cause["ranks"]) == [1, 2]


def test_a_host_that_is_down_at_the_start_is_replaced_by_a_spare(login, cli):
    (cli.folder / "go").touch()
    result = login("--hosts", "node1,nowhere,node3", "--nnodes", 2, "-c", UNTIL_GO).wait().ok()
    assert result.lines == ["attempt 0 of 2 node1", "attempt 0 of 2 node3"]
    assert "going on without nowhere" in result.stderr


@pytest.mark.parametrize(
    ("outer", "words"),
    [
        ((), ("--hosts", "node1,node2")),
        (("salloc", "-Q", "-N2", "-n2"), ()),
        ((), ("--hosts", "node1,node2", "--via", "mpi", "--cmd", "mpirun.openmpi")),
        ((), ("--hosts", "node1,node2", "--via", "mpi", "--cmd", "mpirun.mpich", "--mpi-ranks")),
        ((), ("-n", 2, "--via", "queue", "--cmd", ROOT / "tests/cluster/slurm.pl")),
        (("srun", "-N2", "-n2"), ()),
        (("mpirun.mpich", "-hosts", "node1,node2", "-n", "2"), ()),
    ],
    ids=["ssh", "slurm", "mpi", "mpi-ranks", "queue", "under-srun", "under-mpirun"],
)
def test_every_transport_restarts(lab, cli, outer, words):
    code = "import os, sys; n = os.environ['TORCHELASTIC_RESTART_COUNT']; print(n)\n"
    code += "sys.exit(n + os.environ['RANK'] == '01')"
    result = cli.run(*words, "--max-restarts", 1, "-c", code, prefix=lab.command("login", outer)).ok()
    assert result.lines.count("1") == 2
