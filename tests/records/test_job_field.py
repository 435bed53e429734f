"""The report's `job`: what ran, at which commit, and with which versions."""

import os
import platform
import subprocess
import sys
import time

import pytest
from support.waiting import until

import rankrun
from rankrun._base.hiding import command_line
from rankrun._shipping.checkout import CheckoutProbe


def git(folder, *words):
    argv = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def commit(cli):
    cli.write("one", "tracked")
    for words in (["init"], ["add", "tracked"], ["commit", "-m", "first"]):
        git(cli.folder, *words)
    return git(cli.folder, "rev-parse", "HEAD").strip()


def test_git_tells_the_commit_and_any_edit_and_its_index_is_left_alone(cli, commit, monkeypatch):
    monkeypatch.setenv("GIT_DIR", "/a/hook's/repository")
    cli.write("", "inner/untracked")
    os.utime(cli.folder / "tracked", (1, 1))  # a plain `git status` would now write the index
    index = (cli.folder / ".git/index").read_bytes()
    assert CheckoutProbe(str(cli.folder / "inner")).close(60) == (commit, False)
    assert (cli.folder / ".git/index").read_bytes() == index
    cli.write("two", "tracked")
    assert CheckoutProbe(str(cli.folder)).close(60) == (commit, True)


def test_without_a_repository_a_commit_or_git_nothing_is_known(cli, monkeypatch):
    assert CheckoutProbe(str(cli.folder)).close(60) == (None, None)
    git(cli.folder, "init")
    assert CheckoutProbe(str(cli.folder)).close(60) == (None, None)
    git(cli.folder, "commit", "--allow-empty", "-m", "first")
    monkeypatch.setenv("PATH", str(cli.folder))
    assert CheckoutProbe(str(cli.folder)).close(60) == (None, None)


def test_a_git_that_hangs_gives_its_commit_is_not_waited_for_and_is_not_left_running(cli, commit):
    script = f'#!/bin/sh\n[ "$1" = rev-parse ] && echo {commit} && echo $$ >asked && exit\nsleep 600 & wait\n'
    (cli.folder / cli.write(script, "bin/git")).chmod(0o755)
    asked, env = cli.folder / "asked", {"PATH": f"{cli.folder}/bin:{os.environ['PATH']}"}
    job = cli.start("--log-dir=logs", "--no-python", "cat", env=env, stdin=subprocess.PIPE)
    until(lambda: asked.exists() and asked.read_text(), "git to be asked for the commit alone")
    until(lambda: not os.path.exists(f"/proc/{asked.read_text().strip()}"), "its answer to be taken")
    job.popen.stdin.close()
    job.wait(20).ok()  # less than git is given, and the check for leaks would find its `sleep`
    found = cli.report()["job"]
    assert (found["commit"], found["dirty"], found["python"], found["torch"]) == (commit, None, None, None)


def test_the_fields_have_no_value_of_a_variable_and_the_versions_are_the_ranks(cli, state):
    cli.write("raise SystemExit('imported')", "libraries/torch/__init__.py")
    cli.write("__all__ = ['__version__']\n__version__ = '9.8.7+cu200'\n", "libraries/torch/version.py")
    words = ["--env", "a=s3cret", "--env=PYTHONPATH=libraries", cli.write(""), "--key=a-long-s3cret", "a b"]
    before = time.time()
    cli.run("-n", 2, "--log-dir=logs", *words, env={"TOKEN": "a-long-s3cret"}).ok()
    job = cli.report()["job"]
    assert before - 0.001 <= job["started"] <= job.pop("started") + job.pop("seconds") <= time.time() + 0.001
    assert job == {
        "id": os.listdir(state / "jobs")[0],
        "command": "rankrun -n 2 --log-dir=logs --env a --env=PYTHONPATH script.py '--key=$TOKEN' 'a b'",
        "folder": str(cli.folder),
        "commit": None,
        "dirty": None,
        "python": platform.python_version(),
        "torch": "9.8.7+cu200",
        "rankrun": rankrun.__version__,
    }
    assert not any(b"s3cret" in path.read_bytes() for path in state.glob("history/*"))


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["env", "TOKEN=a b", "x"], "env TOKEN=... x"),
        (["sh", "-c", "cd a; KEY='x y' run"], "sh -c 'cd a; KEY=...'"),
        (["--sbatch=--export=ALL,KEY=x"], "--sbatch=--export=ALL,KEY=..."),
        (["t.py", "MODEL.LR=0.1", "lr=3", "--env", "Pong"], "t.py MODEL.LR=0.1 lr=3 --env Pong"),
        (["t.py", "--hf-token", "abc", "--api_key=a b", "-v"], "t.py --hf-token ... --api_key=... -v"),
        (["t.py", "+db.password=$x!", "--apiKey", "a\nb"], "t.py +db.password=... --apiKey ..."),
        (["sh", "-c", "t.py --secret abc"], "sh -c 't.py --secret ...'"),
        (["--data", "https://me:a@b@host/c@d"], "--data https://...@host/c@d"),
        (["--max-tokens", "9", "--tokenizer=a", "key", "b"], "--max-tokens 9 --tokenizer=a key b"),
        (["--use-auth-token", "--lr", "3"], "--use-auth-token --lr 3"),
        (["train_a_model.py", "/scratch/somebody", "4"], "train_a_model.py /scratch/somebody 4"),
    ],
)
def test_what_a_command_keeps(words, shown):
    variables = {"SLURM_JOB_NAME": "train_a_model.py", "SCRATCH": "/scratch/somebody", "N": "4"}
    assert command_line(words, variables, "train_a_model.py") == shown


def test_a_launchers_report_has_it_too(cli):
    code = "import rankrun\ntry: rankrun.Launcher(1).run(int, 'x')\n"
    code += "except rankrun.JobFailed as error: print(error.report.job.command, error.report.job.python)"
    assert cli.python(cli.write(code), "--lr=1").ok().stdout == f"script.py --lr=1 {sys.version.split()[0]}\n"
