"""Arrays and --env under rankrun submit, on the test cluster."""

import json
import os
from pathlib import Path

import pytest
from driver.test_recovery import hasten, slurm, state, submitted
from support.waiting import until


@pytest.fixture
def login(lab, cli):
    def start(*words, **env):
        prefix = lab.command("login", [], {"XDG_STATE_HOME": str(cli.folder / "state"), **env})
        return cli.start(*words, prefix=prefix)

    return start


def test_an_array_fails_with_any_of_its_tasks_and_each_keeps_its_logs(login, cli):
    code = "import os, sys; task = os.environ['SLURM_ARRAY_TASK_ID']; print('I am', task)\n"
    code += "sys.exit(7 * (task == '1'))"
    job = login("submit", "--wait", "--sbatch=--array=0-2", "--log-dir", "logs", "-c", code)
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
