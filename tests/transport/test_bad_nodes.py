"""A node that cannot take part is named with the cure."""

import sys

import pytest
from cluster.ways import SSH, WAYS, Way, each_way, interpreter

import rankrun

NOTHING = ("--log-dir=logs", "--no-python", "true")


def assert_refused(cli, result, host, *texts):
    assert result.returncode == 125, result
    assert [(cause["kind"], cause["host"]) for cause in cli.report()["causes"]] == [("start", host)], result
    assert all(text in result.stderr for text in (host, *texts)), result
    assert "Traceback" not in result.stderr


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


@each_way()
def test_a_node_without_rankrun_is_given_it(cli, lab, way):
    python = interpreter(cli, f"env XDG_STATE_HOME={cli.folder}/state {sys.executable} -S -E")
    lines = way.run(cli, lab, python, "-c", "import rankrun; print(rankrun.__file__)").ok().lines
    assert [line.startswith(f"{cli.folder}/state/") for line in lines].count(True) in (1, 2)
    assert rankrun.__file__ in lines


def test_a_missing_folder(cli, lab):
    lab.path("login", "/run/only-here").mkdir(exist_ok=True)
    way = Way(("--hosts=localhost,node2", "--ship=never"), ("env", "--chdir=/run/only-here"))
    result = way.run(cli, lab, f"--log-dir={cli.folder}/logs", *NOTHING[1:])
    assert_refused(cli, result, "node2", "/run/only-here")


def test_every_node_that_lacks_the_folder_is_named(cli, lab):
    lab.path("login", "/run/only-here").mkdir(exist_ok=True)
    hosts = ["node1", "node2", "node3", *map(lab.address, lab.nodes)]
    way = Way((f"--hosts=localhost,{','.join(hosts)}", "--ship=never"), ("env", "--chdir=/run/only-here"))
    result = way.run(cli, lab, f"--log-dir={cli.folder}/logs", *NOTHING[1:])
    assert_refused(cli, result, "node1", "/run/only-here", *hosts)
    assert cli.report()["causes"][0]["ranks"] == [1, 2, 3, 4, 5, 6]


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
