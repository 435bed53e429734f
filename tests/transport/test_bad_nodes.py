"""A node that cannot take part is named with the cure, by a job and by `rankrun doctor`."""

import shutil
import sys
from pathlib import Path

import pytest
from cluster.ways import SSH, WAYS, Way, each_way

import rankrun

NOTHING = ("--log-dir=logs", "--no-python", "true")


def assert_refused(cli, result, host, *texts):
    assert result.returncode == 125, result
    assert [(cause["kind"], cause["host"]) for cause in cli.report()["causes"]] == [("start", host)], result
    assert all(text in result.stderr for text in (host, *texts)), result
    assert "Traceback" not in result.stderr


def interpreter(cli, on_node2):
    """The usual one, except on node2."""
    cli.write(
        f'#!/bin/sh\n[ $(hostname) = node2 ] && exec {on_node2} "$@"\nexec {sys.executable} "$@"\n', "python"
    )
    (cli.folder / "python").chmod(0o755)
    return "--python=./python"


@pytest.mark.parametrize("via", ["ssh", "openmpi", "mpich"])
def test_an_unknown_host(cli, lab, via):
    result = Way((*WAYS[via].words, "--hosts=node1,nowhere")).run(cli, lab, *NOTHING)
    assert_refused(cli, result, "nowhere", "Check its spelling")


def test_an_unreachable_host(cli, lab):
    lab.kill("node2")
    assert_refused(
        cli, SSH.run(cli, lab, "--node-timeout=2", *NOTHING), "node2", "unreachable", "`ssh node2`"
    )


def test_a_refused_key(cli, lab):
    result = Way(("--hosts=node1,nobody@node2",)).run(cli, lab, *NOTHING)
    assert_refused(cli, result, "nobody@node2", "ssh-copy-id nobody@node2")


def test_an_unknown_host_key_is_not_asked_about(cli, lab):
    result = Way(("--hosts=node1", "--cmd=ssh -o UserKnownHostsFile=/dev/null")).run(cli, lab, *NOTHING)
    assert_refused(cli, result, "node1", "host key")


@each_way("ssh", "slurm", "openmpi", "mpich")
def test_a_missing_interpreter(cli, lab, way):
    result = way.run(cli, lab, interpreter(cli, "/no/python"), *NOTHING)
    assert_refused(cli, result, "node2", "/no/python", "--python")


def test_a_missing_rankrun(cli, lab):
    result = SSH.run(cli, lab, interpreter(cli, f"{sys.executable} -S -E"), *NOTHING)
    assert_refused(cli, result, "node2", "cannot import rankrun there. Install it")


def test_another_version(cli, lab):
    shutil.copytree(Path(rankrun.__file__).parent, cli.folder / "old/rankrun")
    cli.write('__version__ = "0.0.1"', "old/rankrun/_base/version.py")
    python = interpreter(cli, f"env PYTHONPATH={cli.folder}/old {sys.executable}")
    result = SSH.run(cli, lab, python, *NOTHING)
    assert_refused(cli, result, "node2", "0.0.1", rankrun.__version__, "Install the same")


def test_a_missing_folder(cli, lab):
    lab.path("login", "/run/only-here").mkdir(exist_ok=True)
    way = Way(("--hosts=localhost,node2",), ("env", "--chdir=/run/only-here"))
    result = way.run(cli, lab, f"--log-dir={cli.folder}/logs", *NOTHING[1:])
    assert_refused(cli, result, "node2", "/run/only-here")


def test_a_node_outside_the_allocation(cli, lab):
    result = Way(("--via=slurm", "--hosts=node3"), WAYS["slurm"].around).run(cli, lab, *NOTHING)
    assert_refused(cli, result, "node3", "allocation", "srun: error")


@pytest.mark.parametrize(
    ("command", "text"),
    [("no-such.pl", "--cmd"), (WAYS["queue"].words[3] + " --mem 4G", "--mem is not described")],
)
def test_a_queue_command_that_fails(cli, lab, command, text):
    assert_refused(cli, Way(("--via=queue", "--cmd", command)).run(cli, lab, *NOTHING), "queue-0", text)


def test_a_node_that_never_joins_is_listed_with_the_address(cli, lab):
    cli.write("exec sleep 600", "hang.sh")
    python = interpreter(cli, f"sh {cli.folder}/hang.sh")
    result = WAYS["slurm"].run(cli, lab, python, "--start-timeout=6", *NOTHING)
    assert_refused(cli, result, "node2", "waiting for node2", lab.address("login"))


def test_a_queued_job_is_cancelled_at_the_deadline(cli, lab):
    way = Way((*WAYS["queue"].words[:4], "--nnodes=4", "--start-timeout=4"))
    assert way.run(cli, lab, *NOTHING).returncode == 125
    assert lab.run("login", ["squeue", "--noheader", "--states=PENDING"]).stdout == ""


def doctor(cli, lab, *words, around=()):
    result = cli.run("doctor", *words, prefix=lab.command("login", around))
    table, _, problems = result.stdout.partition("\n\n")
    return result.returncode, {line.split()[0]: line.split()[1:] for line in table.splitlines()[1:]}, problems


@pytest.mark.torch
def test_doctor_passes_an_allocation(cli, lab):
    status, rows, problems = doctor(cli, lab, around=(*WAYS["slurm"].around, "--gres=gpu:2"))
    assert (status, problems) == (0, "No problems found.\n")
    for node in ("node1", "node2"):
        assert rows[node][0] == "ok"
        assert rows[node][4:] == ["2", lab.address(node), "eth0", "ok", "ok", "(gloo)"]


@pytest.mark.torch
def test_doctor_reports_every_problem_and_checks_the_rest(cli, lab):
    with lab.apart("node1", "node3"):
        words = ("--hosts=node[1-3],nowhere,login", interpreter(cli, "/no/python"))
        status, rows, problems = doctor(cli, lab, *words)
    assert status == 1
    assert {node: row[-1] for node, row in rows.items() if row[0] == "ok"} == {
        "node1": "(gloo)",
        "node3": "-",
        "login": "(gloo)",
    }
    for text in ("node2: the interpreter", "nowhere: ssh does not know", "node3: it cannot connect to node1"):
        assert text in problems
