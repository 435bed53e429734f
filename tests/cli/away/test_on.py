"""--on, from node3 as a laptop. Its project and its state folder are in its own /dev/shm."""

import json
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from cluster import config
from cluster.slurm import slurm, submitted
from support.pythons import other_pythons
from support.waiting import until

from rankrun._cli.away.words import split_host
from rankrun._cli.main import SUBCOMMANDS

PRIVATE = "/dev/shm/away"
PROJECT = f"{PRIVATE}/my 'prøject'"
ODD = "a b'\"$(c)` 日本 ${local_rank}"
SCRIPT = """
    import os, sys, time
    rank, gate = os.environ["RANK"], os.environ["GATE"]
    print("up", rank, os.uname().nodename, flush=True)
    try:
        print("to stderr", file=sys.stderr, flush=True)
        while not os.path.exists(gate): time.sleep(0.02)
    finally:
        from version import NAME
        with open(f"{NAME}-{rank}.out", "w", encoding="utf-8") as file:
            print(*sys.argv[1:2], *(open(path).read() for path in sys.argv[2:]), file=file)
            print(*(os.environ.get(name, "")[::-1] for name in ("GIVEN", "TOKEN")), file=file)
    print("bye", flush=True)
    sys.exit(7 * (rank == "1"))
"""


class Laptop:
    def __init__(self, lab, cli):
        self.lab, self.cli = lab, cli
        self.project = lab.path("node3", PROJECT)
        self.gate = cli.folder / "gate"
        self.project.mkdir(parents=True)
        self.write("train.py", textwrap.dedent(SCRIPT))
        self.write("version.py", "NAME = 'first'")

    def write(self, name, text):
        (self.project / name).write_text(text.lstrip("\n"), encoding="utf-8")

    def read(self, name):
        return (self.project / name).read_text(encoding="utf-8")

    def start(self, *words, **variables):
        env = {"XDG_STATE_HOME": f"{PRIVATE}/state", "GATE": str(self.gate), **variables}
        return self.cli.start(*words, prefix=self.lab.command("node3", ["env", "-C", PROJECT], env))

    def run(self, *words, **variables):
        return self.start(*words, **variables).wait()

    def listed(self, *job):
        return json.loads(self.run("ps", "--json", *job).ok().stdout)


@pytest.fixture
def laptop(lab, cli):
    yield Laptop(lab, cli)
    for host in lab.hosts:
        shutil.rmtree(lab.path(host, PRIVATE), ignore_errors=True)
    shutil.rmtree(lab.path("login", f"{config.HOME}/.local/state"), ignore_errors=True)


@pytest.fixture
def apart(lab):
    """No two hosts share a state folder, and every login prints something."""
    with lab.login_noise(bashrc=f"export XDG_STATE_HOME={PRIVATE}/state; printf 'Loading modules'\n"):
        yield


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The option for a Python that has no package, and if possible is the oldest that rankrun takes."""
    python, folder = [*other_pythons(10), sys.executable][0], tmp_path_factory.mktemp("bare")
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    return f"--python={folder}/bin/python"


def test_a_detached_job_is_reached_by_its_id_and_keeps_its_files_through_an_edit(laptop, lab, apart, bare):
    laptop.write("data", "the data")
    words = ("--on", "login", "--detach", bare, "--env", "GIVEN=s3cret", "train.py", ODD, f"{PROJECT}/data")
    first = laptop.run(*words, TOKEN="t0ken-s3cret").ok().stdout.removesuffix("\n")
    laptop.write("version.py", "NAME = 'second'")
    second = laptop.run("--detach", "--on=login", bare, "train.py").ok().stdout.removesuffix("\n")
    until(lambda: not lab.processes("node3"), "the laptop to have no part in them")

    listed = [(job["id"], job["on"], job["ranks"][0]["host"]) for job in laptop.listed()]
    assert listed == [(first, "login", "login"), (second, "login", "login")]
    assert not any("s3cret" in " ".join(psutil.Process(pid).cmdline()) for pid in lab.processes("login"))
    assert "Name one" in laptop.run("stop").stderr
    assert "Rank 0 is at train.py:6" in laptop.run("stacks", first[-6:]).ok().stdout
    for way in ([], ["--on", "login"]):
        assert "   0  login" in laptop.run(*way, "top", first).ok().stdout
    laptop.run("stop", second).ok()
    laptop.run("report", "--html", "page.html").ok()
    laptop.run("--on", "login", "report", second, "--trace", "trace.json").ok()
    assert "up 0 login" in laptop.read("page.html") and json.loads(laptop.read("trace.json"))["traceEvents"]
    assert "interrupted by SIGTERM" in laptop.run("report").ok().stdout

    laptop.run("fetch", first).ok()  # too early, which must not make rankrun forget the copy
    follower = laptop.start("logs", "-f").wait_for("to stderr")
    laptop.gate.touch()
    assert sorted(follower.wait().ok().lines) == ["bye", "to stderr", "up 0 login"]
    laptop.run("fetch", first).ok()
    assert (
        laptop.read("first-0.out") == f"{ODD.replace('${local_rank}', '0')} the data\nterc3s terc3s-nek0t\n"
    )
    assert laptop.listed() == []
    assert "up 0 login" in laptop.run("report", first, "--html=-").ok().stdout
    for host in ("node3", "login"):
        records = [path for path in lab.path(host, f"{PRIVATE}/state").rglob("*") if path.is_file()]
        assert records and not any(b"s3cret" in path.read_bytes() for path in records)

    shutil.rmtree(lab.path("login", PRIVATE))  # as when a rented machine is given back
    assert "succeeded" in laptop.run("report", first).ok().stdout
    assert "bye" in laptop.run("logs", first).ok().stdout
    page = laptop.run("report", first, "--html=-").ok()
    assert "The job succeeded" in page.stdout and "only the report was fetched" in page.stderr
    outcomes = [(job["id"], job["status"]) for job in laptop.listed("-a")]
    assert outcomes == [(second, "interrupted"), (first, "ok")]


def test_an_attended_job_outlasts_its_connection_and_ends_as_if_it_ran_here(laptop, lab, apart):
    git = ["git", "-C", PROJECT, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["commit", "--allow-empty", "-m", "first"], ["rev-parse", "HEAD"]):
        commit = lab.run("node3", [*git, *words]).stdout.strip()
    job = laptop.start("--on", "login", "--hosts", "node1,node2", "train.py")
    job.wait_for("up", 2).wait_for("to stderr", 2)
    [line] = [one for one in map(psutil.Process, lab.processes("node3")) if one.name() == "ssh"]
    line.kill()
    job.wait_for("Connecting again")
    laptop.gate.touch()
    result = job.wait()
    assert result.returncode == 7 and "Root cause: rank 1 on node2" in result.stderr, result
    assert [line for line in result.lines if line != "bye"] == ["up 0 node1", "up 1 node2"]
    assert result.stderr.count("to stderr") == 2
    assert (laptop.project / "first-1.out").exists()
    found = json.loads(laptop.run("report", "--json").ok().stdout)["job"]
    assert (found["commit"], found["command"]) == (commit, "rankrun --hosts node1,node2 train.py")
    merged = laptop.run("logs", "--merge").ok()
    assert re.search(r"\.\d{3} \[rank 1\] up 1 node2", merged.stdout) and "Root cause" in merged.stderr
    lab.cut("node3")  # the host need not be asked
    try:
        [listed] = laptop.listed("-a")
    finally:
        lab.heal("node3")
    assert (listed["id"], listed["on"], listed["exit_code"]) == (found["id"], "login", 7)
    assert laptop.run("fetch").ok().stdout.startswith("Nothing is waiting")


def test_ctrl_c_stops_the_job_and_a_closed_terminal_does_not(laptop, lab):
    job = laptop.start("--on", "login", "train.py").wait_for("to stderr")
    job.signal(signal.SIGINT)
    assert job.wait().returncode == 130 and (laptop.project / "first-0.out").exists()

    job = laptop.start("--on", "login", "train.py").wait_for("to stderr")
    job.signal(signal.SIGHUP)
    result = job.wait()
    [left] = laptop.listed()
    assert result.returncode == 129 and f"job {left['id']} may still be running on login" in result.stderr
    lab.cut("node3")
    try:
        assert [job["state"] for job in laptop.listed()] == ["unreachable"]
    finally:
        lab.heal("node3")
    assert left["id"] in laptop.run("--on", "login", "ps").ok().stdout
    laptop.run("stop").ok()


def test_a_host_with_these_very_files_gets_a_copy_which_its_leftovers_keep(laptop, lab, apart, bare):
    source = """
        import os, subprocess
        late = 'until [ -e "$GATE" ]; do sleep 0.05; done; cat version.py > late.tmp; mv late.tmp late.out'
        subprocess.Popen(["sh", "-c", f"{late}; exec sleep 600"])
        print(os.getcwd(), os.environ["PYTHONPATH"].count("/copies/"), sep="\\n", file=open("early.out", "w"))
    """
    laptop.write("leave.py", textwrap.dedent(source))
    shutil.copytree(laptop.project, lab.path("login", PROJECT))
    said = laptop.run("--on", "login", bare, "leave.py").ok().stderr
    [job] = re.findall(r"left running .* `rankrun stop (.*)`", said)
    folder, copies = laptop.read("early.out").splitlines()
    assert copies == "1"
    laptop.write("version.py", "NAME = 'second'")
    assert laptop.run("--on", "login", "--no-python", "pwd").ok().lines != [folder]
    laptop.gate.touch()
    until(lab.path("login", f"{folder}/late.out").exists)
    laptop.run("fetch", job).ok()
    assert laptop.read("late.out") == "NAME = 'first'"
    assert "Stopped leftovers" in laptop.run("stop", job).ok().stdout


@pytest.fixture
def module(laptop, lab, cli):
    """The option without which a login finds none of Slurm's commands, as where a site has it in a module."""
    for name in ("sbatch", "squeue", "srun"):
        (cli.folder / cli.write("#!/bin/sh\nexit 127\n", f"absent/{name}")).chmod(0o755)
    laptop.write("slurm.sh", "PATH=/usr/bin:$PATH")
    with lab.login_noise(bashrc=f"PATH={cli.folder}/absent:$PATH\n"):
        yield "--envfile=slurm.sh"


def test_a_job_is_submitted_from_the_laptop_and_keeps_its_copy_while_it_is_queued(laptop, lab, bare, module):
    laptop.write("data", "as submitted")
    flags = (bare, module, "--sbatch=--hold", "--env=GIVEN=s3cret")
    words = ("--on", "login", "submit", *flags, "train.py", "x", "data")
    job = submitted(laptop.start(*words))
    laptop.write("data", "as edited")
    assert laptop.run("--on", "login", "--no-python", "cat", "data").ok().stdout == "as edited"
    assert [(one["id"], one["state"]) for one in laptop.listed()] == [(job, "pending")]
    follower = laptop.start("logs", "-f", job)
    slurm(lab, "scontrol", "release", job)
    follower.wait_for("to stderr")
    assert "Rank 0 is at" in laptop.run("stacks", job).ok().stdout
    laptop.gate.touch()
    assert "bye" in follower.wait().ok().stdout
    laptop.run("--on", "login", "fetch", job).ok()
    assert laptop.read("first-0.out") == "x as submitted\nterc3s \n"
    assert "Nothing is waiting" in laptop.run("fetch", job).ok().stdout


def test_submit_waits_and_fetches_or_says_that_the_nodes_do_not_see_its_logs(laptop, lab, bare):
    laptop.gate.touch()
    words = ("--on", "login", "submit", "--wait", bare)
    result = laptop.run(*words, "--nodes=2", "train.py")
    assert result.returncode == 7 and "up 0 node1" in result.stdout, result
    assert (laptop.project / "first-1.out").exists()
    result = laptop.run(*words, f"--log-dir={PRIVATE}/logs", "train.py")
    assert result.returncode and f"It left no output in {PRIVATE}/logs." in result.stderr, result


def test_mistakes_on_either_side_are_named(laptop):
    for words, status, said in [
        (["--on", "login", "--detach", "absent.py"], 2, "there is no script 'absent.py'"),
        (["--on", "node1,node2", "train.py"], 2, "--on takes one host"),
        (["--on", "login", "-n", "0", "train.py"], 2, "-n must be"),
        (["--on", "nowhere", "train.py"], 125, "ssh does not know that name"),
    ]:
        result = laptop.run(*words)
        assert (result.returncode, result.stdout) == (status, "") and said in result.stderr, result
    assert laptop.listed() == []


@pytest.mark.parametrize(
    ("words", "host", "rest"),
    [
        ("--on a x.py --on b", "a", "x.py --on b"),
        ("--on a submit -N 2 x.py", "a", "submit -N 2 x.py"),
        ("submit -N 2 --on a x.py", "a", "submit -N 2 x.py"),
        ("--on=a logs -f", "a", "logs -f"),
        ("--on a -- ps", "a", "-- ps"),
        ("--on a submit --help", None, "submit --help"),
        ("x.py --on a", None, "x.py --on a"),
    ],
)
def test_the_host_is_told_from_the_programs_own_words(words, host, rest):
    assert split_host(words.split(), SUBCOMMANDS) == (host, rest.split())
