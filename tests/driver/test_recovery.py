"""Restarts, spares and submitted jobs on the test cluster."""

import re
import signal

import pytest
from support.running import ROOT, Runner
from support.waiting import until

# The example, held at step 60 of its first run so that the test can strike there.
HELD = f"""
import os, sys, time, rankrun
import torch, torch._dynamo
sys.path.append({str(ROOT / "examples")!r})
import resume

plain = resume.batch
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and not os.path.exists("go")

def batch(step, place):
    if step == 60 and first:
        print("held", os.getpid())
        while not os.path.exists("go"):
            if os.path.exists(f"die{{place.rank}}"):
                os.kill(os.getpid(), 9)
            time.sleep(0.01)
    time.sleep(0.02 * (60 < step < 150 and first))
    return plain(step, place)

resume.batch = batch
resume.main()
"""
UNTIL_GO = """
import os, socket, time
env = os.environ
print("attempt", env["TORCHELASTIC_RESTART_COUNT"], "of", env["WORLD_SIZE"], socket.gethostname())
while not os.path.exists("go"):
    time.sleep(0.01)
"""
TRAINING = ("held.py", "--checkpoint", "run.pt")


def weights(text):
    return re.findall(r"final weights (\w+)", text)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("undisturbed")) as runner:
        [found] = weights(
            runner.run("-n", 4, ROOT / "examples/resume.py", "--checkpoint", "run.pt").ok().stdout
        )
    return found


@pytest.fixture
def login(lab, cli):
    prefix = lab.command("login", [], {"XDG_STATE_HOME": str(cli.folder / "state")})
    return lambda *words: cli.start(*words, prefix=prefix)


def slurm(lab, *words):
    done = lab.run("login", words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def state(lab, job_id):
    return slurm(lab, "squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T")


def submitted(job):
    return re.search(r"Submitted job (\d+)", job.wait_for("Submitted job").stderr + job.stdout)[1]


def hasten(lab, job_id):
    """Slurm holds a requeued job back until its old credential has expired, and then some more."""
    until(lambda: state(lab, job_id) == "PENDING", "the job to be queued again")
    ended = int(slurm(lab, "date", "+%s"))
    until(lambda: int(slurm(lab, "date", "+%s")) > ended + 1, "its credential's second to pass")
    slurm(lab, "scontrol", "update", f"JobId={job_id}", "StartTime=now")


@pytest.mark.torch
def test_the_example_ends_with_the_same_weights_after_a_killed_rank(login, cli, undisturbed):
    cli.write(HELD, "held.py")
    job = login("--hosts", "node1:2,node2:2", "--max-restarts", 1, *TRAINING).wait_for("held", 4)
    (cli.folder / "die3").touch()
    result = job.wait().ok()
    assert "rank 3 on node2 was killed by SIGKILL" in result.stderr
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


def test_wait_shows_the_output_and_exits_as_the_job_did(login, cli):
    code = "import os, sys; print(sys.argv[1], os.environ['CUDA_VISIBLE_DEVICES'])\n"
    code += "sys.exit(7 * (os.environ['RANK'] == '3'))"
    words = (
        "--nodes",
        2,
        "--gpus-per-node",
        2,
        "--time",
        5,
        "--job-name",
        "a 'b' \"c\" #d",
        "--log-dir",
        "50% of $x",
    )
    result = login("submit", "--wait", *words, "-c", code, "a $b\n`c`").wait()
    assert result.returncode == 7 and "Root cause: rank 3 on node2" in result.stderr, result
    assert "a $b\n`c` 0,1\n" in result.stdout
    assert len(cli.report("50% of $x")["ranks"]) == 4


def test_slurms_refusal_is_passed_on(login):
    result = login("submit", "--partition", "absent", "-c", "0").wait()
    assert result.returncode == 125 and "nvalid partition" in result.stderr


POLLING = """
import os, time, rankrun
rankrun.preempted(); print("polling")
while not rankrun.preempted():
    time.sleep(0.01)
print("saving")
while os.path.exists("slow"):
    time.sleep(0.01)
print("saved")
"""


def output(cli, text, count=1):
    log = cli.folder / "logs/slurm.out"
    until(lambda: log.exists() and log.read_text().count(text) >= count, f"{text!r} in the job's output")


def test_logs_and_stop_take_the_id_and_a_stopped_job_saves_but_is_not_requeued(login, lab, cli):
    job_id = submitted(login("submit", "-n", 2, "--log-dir", "logs", "-c", POLLING))
    output(cli, "polling", 2)
    assert "polling" in login("logs", job_id).wait().ok().stdout
    login("stop", job_id).wait().ok()
    until(lambda: state(lab, job_id) == "CANCELLED", "the job to end")
    output(cli, "saved", 2)


def test_scancel_during_the_save_is_final(login, lab, cli):
    (cli.folder / "slow").touch()
    job_id = submitted(login("submit", "--log-dir", "logs", "-c", POLLING))
    output(cli, "polling")
    slurm(lab, "scancel", "--batch", "--signal=USR1", job_id)
    output(cli, "saving")
    slurm(lab, "scancel", job_id)
    (cli.folder / "slow").unlink()
    until(lambda: not any(map(lab.processes, lab.nodes)), "the job's processes to end")
    assert until(lambda: state(lab, job_id).replace("COMPLETING", "")) == "CANCELLED"


def test_a_signal_to_every_process_of_the_step_preempts_and_requeues_are_bounded(login, lab, cli):
    job = login("submit", "--wait", "--nodes", 2, "--max-requeues", 1, "--log-dir", "logs", "-c", POLLING)
    job_id = submitted(job)
    job.wait_for("polling", 2)
    slurm(lab, "scancel", "--signal=USR1", job_id)
    job.wait_for("saved", 2).wait_for("requeueing")
    hasten(lab, job_id)
    job.wait_for("polling", 4)
    slurm(lab, "scancel", "--batch", "--signal=USR1", job_id)
    result = job.wait()
    assert result.returncode == 128 + signal.SIGUSR1 and "not requeued" in result.stderr


def test_scancel_reaches_a_ranks_own_handler_once(login, lab, cli):
    code = "import signal, time; signal.signal(15, lambda *_: print('handled')); print('up'); time.sleep(600)"
    job_id = submitted(login("submit", "--nodes", 2, "--grace", 2, "--log-dir", "logs", "-c", code))
    output(cli, "up", 2)
    slurm(lab, "scancel", job_id)
    until(lambda: state(lab, job_id) == "CANCELLED", "the job to end")
    assert (cli.folder / "logs/slurm.out").read_text().count("handled") == 2


def test_the_warning_does_not_kill_a_program_that_never_asks(login, lab, cli):
    job = login("submit", "--wait", "-c", UNTIL_GO)
    job_id = submitted(job)
    job.wait_for("attempt")
    slurm(lab, "scancel", "--batch", "--signal=USR1", job_id)
    (cli.folder / "go").touch()
    job.wait().ok()


def test_slurms_own_warning_of_the_time_limit_preempts(login, lab):
    """Slurm looks at its jobs' limits every 30 s. The warning falls due only once the job is running."""
    limit = ["--time", 60, "--warn-before", 590, "--max-requeues", 0]
    job = login("submit", "--wait", "-n", 2, *limit, "-c", POLLING).wait_for("polling", 2)
    slurm(lab, "scontrol", "update", f"JobId={submitted(job)}", "TimeLimit=10")
    result = job.wait()
    assert (result.returncode, result.stdout.count("saved")) == (128 + signal.SIGUSR1, 2), result
