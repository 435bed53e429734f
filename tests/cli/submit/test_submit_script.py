"""rankrun submit, as far as it can be tried without Slurm."""

import json
import os

import pytest

from rankrun._cli.submit import cpus

AWKWARD = [
    "a b",
    "$HOME",
    "`id`",
    "it's",
    '"q"',
    "",
    "x\n#SBATCH --evil",
    "cr\r\nlf",
    "\\",
    "é",
    os.fsdecode(b"\xff"),
]


def directives(text):
    return [line.removeprefix("#SBATCH ") for line in text.splitlines() if line.startswith("#SBATCH")]


def test_the_script_asks_for_what_was_given(cli):
    words = [
        "--nodes",
        2,
        "--gpus-per-node",
        4,
        "--time",
        "2:00:00",
        "--partition",
        "big",
        "--sbatch=--mem=1G",
        *("-A", "a b", "--array", "1, 3-9%2", "--dependency", "afterok:7"),
    ]
    asked = directives(
        cli.run("submit", "--dry-run", *words, "--sbatch", "--qos high", cli.write("")).ok().stdout
    )
    wanted = "--nodes=2 --gres=gpu:4 --ntasks-per-node=4 --time=2:00:00 --partition=big --mem=1G --requeue"
    assert {'"--account=a b"', "--array=1,3-9%2", "--dependency=afterok:7"} <= set(asked)
    assert {*wanted.split(), "--qos high", "--signal=B:USR1@45", "--job-name=script.py"} <= set(asked)


@pytest.mark.parametrize(("time", "seconds"), [("1", 15), ("2:00", 30), ("1-0", 45), ("UNLIMITED", 45)])
def test_a_short_job_is_not_warned_as_it_starts(cli, time, seconds):
    assert (
        f"--signal=B:USR1@{seconds}" in cli.run("submit", "--dry-run", "--time", time, "-c", "0").ok().stdout
    )


def test_the_users_words_stay_text(cli):
    folder = cli.folder / "a $(b) 'c'"
    folder.mkdir()
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    text = cli.run("submit", "--dry-run", "-c", code, *AWKWARD, cwd=folder).ok().stdout
    assert "--evil" not in directives(text)
    (cli.folder / "job.sh").write_text(text)
    assert json.loads(cli.run("job.sh", command=["bash"]).ok().stdout) == AWKWARD


@pytest.mark.parametrize("moment", ["warn()", "atexit.register(warn)"])
def test_a_warning_as_rankrun_starts_or_exits_kills_nothing(cli, moment):
    hook = f"""
        import atexit, os, signal, sys

        def warn():
            print("warned", flush=True)
            os.kill(os.getpid(), signal.SIGUSR1)

        if "--in-job" in sys.orig_argv:
            {moment}
    """
    cli.write(hook, "site/sitecustomize.py")
    code = "import signal; print(signal.getsignal(signal.SIGUSR1).name)"
    cli.write(cli.run("submit", "--dry-run", "-c", code).ok().stdout, "job.sh")
    result = cli.run("job.sh", command=["bash"], env={"PYTHONPATH": str(cli.folder / "site")})
    assert result.ok().lines == ["SIG_DFL", "warned"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-c", "0"], "there is no sbatch"),
        (["--dry-run", "absent.py"], "absent.py"),
        (["--dry-run", "--nodes", "0", "-c", "0"], "--nodes must be"),
        (["--dry-run", "--max-requeues", "-1", "-c", "0"], "--max-requeues must be"),
        (["--dry-run", "--hosts", "a", "-c", "0"], "Slurm chooses the nodes"),
        (["--dry-run", "--partition", "a\nrm x", "-c", "0"], "line break"),
        (["--dry-run", "--array", "a-z", "-c", "0"], "--array needs indices"),
        (["--dry-run", "--ship", "always", "-c", "0"], "Add --no-freeze"),
        (["--dry-run", "--sbatch", "mem", "-c", "0"], "sbatch's own options"),
        (["--dry-run", "-n", "4", "--inject=kill:rank=4,step=1", "-c", "0"], "ranks 0 to 3"),
    ],
)
def test_bad_input_is_refused_at_once(cli, words, said):
    result = cli.run("submit", *words, env={"PATH": str(cli.folder)})
    assert result.returncode == 2 and said in result.stderr and "Traceback" not in result.stderr, result


def test_the_script_holds_no_value_of_env_and_says_where_it_takes_it_from(cli):
    code = "import os, sys; print(os.environ['TOKEN'], *sys.argv[1:])"
    words = ("--job-name", "--env", "--env", "TOKEN=secret", "-c", code, "--env", "A=b")
    text = cli.run("submit", "--dry-run", *words).ok().stdout
    assert "secret" not in text and "SLURM_RANKRUN_ENV_TOKEN" in text
    cli.write(text, "job.sh")
    refused = cli.run("job.sh", command=["bash"])
    assert refused.returncode == 2 and "SLURM_RANKRUN_ENV_TOKEN" in refused.stderr
    result = cli.run("job.sh", command=["bash"], env={"SLURM_RANKRUN_ENV_TOKEN": "given"})
    assert result.ok().stdout == "given --env A=b\n"


def test_waiting_for_a_job_that_slurm_has_forgotten_reads_rankruns_report_and_not_the_users(cli):
    # Stand-ins: the job runs at once, and is gone from the queue when it is asked for.
    for name, body in {"sbatch": "SLURM_JOB_ID=77 bash >/dev/null 2>&1; echo 77", "squeue": ""}.items():
        (cli.folder / cli.write(f"#!/bin/sh\n{body}\n", f"bin/{name}")).chmod(0o755)
    env = {"PATH": f"{cli.folder}/bin:{os.environ['PATH']}", "XDG_STATE_HOME": str(cli.folder / "state")}
    code = """open("logs/report.json", "w").write('{"exit_code": 0}'); exit(7)"""
    assert cli.run("submit", "--wait", "--via=local", "--log-dir=logs", "-c", code, env=env).returncode == 7


def test_a_job_without_gpus_does_not_ask_for_a_whole_large_node(monkeypatch):
    monkeypatch.setattr(cpus, "_node_kinds", lambda _: [(128, 8)])
    assert cpus.fair_shares({}, {"nodes": 1}, [], is_array=False)[0] == 4
    assert cpus.fair_shares({"gpus_per_node": 1}, {"nodes": 1}, [], is_array=False)[0] == 16
