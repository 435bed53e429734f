"""On every transport, a job's leftovers are looked after."""

import json
import re

from cluster.ways import SSH, each_way
from support.waiting import until

LEAVER = """
import subprocess
child = "until [ -e speak ]; do sleep 0.05; done; echo late $RANK; exec sleep 600"
subprocess.Popen(["sh", "-c", child], start_new_session=True)
"""


def test_leftovers_on_other_nodes_are_logged_listed_and_stopped_from_here(cli, lab):
    own = {"XDG_STATE_HOME": str(cli.folder / "state")}
    result = SSH.run(cli, lab, "--log-dir=logs", cli.write(LEAVER), env=own).ok()
    assert sorted(re.findall(r"left running on (\w+): sh ", result.stderr)) == ["node1", "node2"]
    (cli.folder / "speak").touch()
    until(lambda: "late 2" in (cli.folder / "logs/rank-2.log").read_text(), "its output to reach the log")
    login = lab.command("login", [], own)
    listed = json.loads(cli.run("ps", "--json", prefix=login).ok().stdout)
    assert [(entry["kind"], entry["state"]) for entry in listed] == [("leftovers", "running")] * 2
    cli.run("stop", prefix=login).ok()  # the fixture checks that nothing is left
    assert json.loads(cli.run("ps", "--json", prefix=login).ok().stdout) == []


@each_way("slurm", "queue")
def test_leftovers_that_the_scheduler_will_end_get_the_grace(cli, lab, way):
    source = "import subprocess; subprocess.Popen('sleep 4; touch uploaded$RANK', shell=True)"
    assert way.run(cli, lab, "-c", source).ok().stderr == ""
    assert len(list(cli.folder.glob("uploaded*"))) == 3


@each_way("openmpi", "mpich")
def test_leftovers_outlive_mpirun(cli, lab, way):
    source = LEAVER.replace("exec sleep 600", "touch uploaded$RANK")
    assert "left running on node2" in way.run(cli, lab, cli.write(source)).ok().stderr
    (cli.folder / "speak").touch()
    until(lambda: len(list(cli.folder.glob("uploaded*"))) == 3, "all to finish")
