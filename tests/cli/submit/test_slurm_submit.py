"""rankrun submit on the test cluster: waiting, stopping, preemption, arrays and --env."""

import json
import os
import re
import signal
from pathlib import Path

from cluster.slurm import hasten, slurm, state, submitted
from cluster.ways import UNTIL_GO
from support.waiting import until


def test_wait_shows_the_output_and_exits_as_the_job_did(login, cli):
    code = "import os, sys; print(sys.argv[1], os.environ['CUDA_VISIBLE_DEVICES'])\n"
    code += "assert (os.environ['SLURM_CPUS_PER_TASK'], os.environ['SLURM_CPUS_ON_NODE']) == ('2', '4')\n"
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


def test_slurms_refusal_is_passed_on(login, cli):
    result = login("submit", "--partition", "absent", "--log-dir", "logs", "-c", "0").wait()
    assert result.returncode == 125 and "nvalid partition" in result.stderr
    assert not list(cli.folder.glob("logs/*"))


def test_ranks_get_their_share_of_cpus_unless_the_user_or_slurm_says_otherwise(login, lab):
    def asked(words):
        text = login("submit", "--dry-run", *words.split(), "-c", "0").wait().ok().stdout
        return re.findall(r"#SBATCH --cpus-per-task=(\d+)", text)

    assert asked("--gpus 3") == asked("--nodes 2 -n 4") == ["2"]
    assert asked("--gpus-per-node 2 --nproc-per-node 1") == ["4"]
    assert asked("--gpus 1 --cpus-per-task 3") == ["3"]
    assert asked("-n 2") == asked("--nodes 1 --array 0-9") == asked("--gpus 1 --sbatch=--exclusive") == []
    slurm(lab, "scontrol", "create", "PartitionName=own", "Nodes=ALL", "JobDefaults=DefCpuPerGPU=1")
    try:
        assert asked("--gpus 1 -p own") == []
    finally:
        slurm(lab, "scontrol", "delete", "PartitionName=own")


def test_a_queued_and_then_requeued_job_runs_what_was_submitted(login, lab, cli, project):
    train = "import os, model\nprint(model.WORD, open('data/set').read())\n"
    train += "open(os.path.dirname(__file__) + '/result', 'a').write('x')" + POLLING
    settings = "[tool.rankrun]\naccount = 'lab'\nmem = '100M'\nnodes = 2\ncpus-per-task = 3\nmax-requeues = 1"
    project({"train.py": train, "model.py": "WORD = 'old'", ".gitignore": "data", "pyproject.toml": settings})
    first = slurm(lab, "sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    job = login("submit", "--wait", "--dependency", f"afterok:{first}", "train.py", SBATCH_ACCOUNT="other")
    job_id = submitted(job)
    shown = slurm(lab, "scontrol", "show", "job", job_id).split()
    assert {"Account=lab", "MinMemoryNode=100M", "CPUs/Task=3", "JobState=PENDING"} <= set(shown)
    project({"model.py": "WORD = 'new'", "data/set": "late", "pyproject.toml": "[tool.rankrun]\nbroken"})
    slurm(lab, "scontrol", "release", first)
    job.wait_for("polling", 2)
    (cli.folder / "train.py").unlink()
    slurm(lab, "scancel", "--batch", "--signal=USR1", job_id)
    job.wait_for("requeueing")
    hasten(lab, job_id)
    job.wait_for("polling", 4)
    slurm(lab, "scancel", job_id)
    assert job.wait().stdout.count("old late") == 4 and (cli.folder / "result").read_text() == "xxxx"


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


def test_an_array_fails_with_any_of_its_tasks_and_each_keeps_its_logs(login, cli):
    code = "import os, sys; task = os.environ['SLURM_ARRAY_TASK_ID']; print('I am', task)\n"
    code += "sys.exit(7 * (task == '1'))"
    job = login("submit", "--wait", "--array", "0-2", "--log-dir", "logs", "-c", code)
    job_id, result = submitted(job), job.wait()
    assert (result.returncode, result.lines) == (7, [f"[task {task}] I am {task}" for task in range(3)]), (
        result
    )
    assert result.stderr.count("of Slurm job") == 1
    assert f"task 1 of Slurm job {job_id} failed with status 7" in result.stderr
    assert [cli.report(f"logs/task-{task}")["exit_code"] for task in range(3)] == [0, 7, 0]
    assert login("logs", f"{job_id}_2").wait().ok().stdout == "I am 2\n"
    everything = login("logs", job_id).wait().ok().stdout
    assert all(f"({job_id}_{task}):\nI am {task}\n" in everything for task in range(3))


def test_stop_ends_the_running_and_the_waiting_tasks(login):
    code = "import time; print('up'); time.sleep(600)"
    job = login("submit", "--wait", "--sbatch=-a 0-1%1", "-c", code).wait_for("[task 0] up")
    login("stop", submitted(job)).wait().ok()
    result = job.wait()
    assert result.returncode == 143 and result.stderr.count("ended as CANCELLED") == 2, result


SAVING = """
import json, os, time, rankrun
env = os.environ
rankrun.preempted()
with open(f"seen-{env['SLURM_ARRAY_TASK_ID']}-{env.get('SLURM_RESTART_COUNT', 0)}", "w") as file:
    json.dump({name: env[name] for name in env if name.endswith(("TOKEN", "a.b", "EMPTY"))}, file)
print("polling")
while not rankrun.preempted() and not os.path.exists("go"):
    time.sleep(0.01)
"""


def test_one_task_is_requeued_alone_and_env_values_last_but_are_listed_nowhere(login, lab, cli):
    secret = os.urandom(8).hex()
    given = {"TOKEN": f"{secret} 'a' $b=,\n\\" + os.fsdecode(b"\xff"), "a.b": secret, "EMPTY": ""}
    words = ("--env", f"TOKEN={given['TOKEN']}", f"--env=a.b={secret}", "--env", "EMPTY=")
    array = ("--sbatch=--array=0-1", "--sbatch=--export=PATH,XDG_STATE_HOME")
    job = login("submit", "--wait", *array, *words, cli.write(SAVING)).wait_for("polling", 2)
    job_id = submitted(job)
    for host in lab.hosts:
        assert secret not in lab.run(host, ["ps", "-eww", "-o", "args"], errors="replace").stdout
    slurm(lab, "scancel", "--batch", "--signal=USR1", f"{job_id}_1")  # the last task has the array's own id
    job.wait_for("requeueing")
    hasten(lab, f"{job_id}_1")
    assert state(lab, f"{job_id}_0") == "RUNNING"
    job.wait_for("polling", 3)
    (cli.folder / "go").touch()
    job.wait().ok()
    seen = {file.name: json.loads(file.read_text()) for file in cli.folder.glob("seen-*")}
    assert seen == dict.fromkeys(("seen-0-0", "seen-1-0", "seen-1-1"), given)
    kept = filter(Path.is_file, (cli.folder / "state").rglob("*"))
    assert not [file for file in kept if secret.encode() in file.read_bytes()]


def test_a_job_that_is_submitted_from_a_task_of_an_array_is_no_task(login, cli):
    outer = {"SLURM_ARRAY_JOB_ID": "999999", "SLURM_ARRAY_TASK_ID": "3"}
    login("submit", "--log-dir", "logs", "-c", "0", **outer).wait().ok()
    until((cli.folder / "logs/report.json").exists, "the report, in the job's own folder")
