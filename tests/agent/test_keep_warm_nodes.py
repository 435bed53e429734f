"""--keep-warm on other nodes. A module that notes its imports stands in for a heavy library."""

import json
import os
import re
import subprocess
import sys

import pytest
from support.waiting import until

HEAVY = """
import os
with open(os.path.join(os.path.dirname(__file__), "..", "imports"), "a") as file:
    file.write(os.uname().nodename + "\\n")
"""
SHOW = "import heavy, mine, os; print(mine.VALUE, os.environ.get('SET'))"
WAIT = "import heavy, os, time\nprint('up', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)"


class Login:
    def __init__(self, cli, lab, *words, **env):
        self.cli, self.lab, self.words, self.env = cli, lab, words, env
        cli.write(HEAVY, "lib/heavy.py")
        cli.write("VALUE = 1", "mine.py")

    def start(self, *words):
        env = {"XDG_STATE_HOME": f"{self.cli.folder}/state", "PYTHONPATH": f"{self.cli.folder}/lib"}
        return self.cli.start(*words, prefix=self.lab.command("login", [], env | self.env))

    def job(self, code, *words, seconds=120):
        return self.start(*self.words, "--keep-warm", seconds, "--preload=heavy", *words, "-c", code)

    @property
    def imports(self):
        return len((self.cli.folder / "imports").read_text().split())

    def kept(self):
        listed = json.loads(self.start("ps", "--json").wait().ok().stdout)
        return [entry["command"] for entry in listed if entry["kind"] == "template"]

    def await_quiet_nodes(self):
        until(lambda: not any(map(self.lab.processes, self.lab.nodes)), "the nodes' processes to end")


@pytest.fixture
def over_ssh(cli, lab):
    return Login(cli, lab, "--hosts=node1,node2")


@pytest.fixture
def in_allocation(cli, lab):
    salloc = ["salloc", "--nodelist=node[1-2]", "--gres=gpu:2", "sh", "-c", "env; echo ready; exec cat"]
    shell = cli.start(command=lab.command("login", salloc), stdin=subprocess.PIPE).wait_for("ready\n")
    yield Login(cli, lab, **dict(re.findall(r"(?m)^(SLURM\w+)=(.*)", shell.stdout)))
    shell.popen.stdin.close()
    shell.wait()


@pytest.mark.root
@pytest.mark.parametrize("way", ["over_ssh", "in_allocation"])
def test_the_next_command_finds_the_imports_and_sees_every_edit(request, cli, way):
    login = request.getfixturevalue(way)
    for value in (1, 22):
        cli.write(f"VALUE = {value}", "mine.py")
        cli.write(f"export SET={value}", "env.sh")
        assert login.job(SHOW, "--envfile=env.sh").wait().ok().lines == [f"{value} {value}"] * 2
    assert login.imports == 2
    assert login.kept() == ["keeps imports warm on node1, node2"]

    waiting = login.job(WAIT, "--envfile=env.sh").wait_for("up", 2)
    assert login.job(SHOW, "--envfile=env.sh").wait().ok().lines == ["22 22"] * 2
    (cli.folder / "go").touch()
    waiting.wait().ok()
    assert login.imports == 4
    until(lambda: len(login.kept()) == 1, "one set of agents to stay")
    login.start("stop").wait().ok()
    login.await_quiet_nodes()
    assert login.kept() == []


def test_a_killed_drivers_ranks_stop_and_an_idle_agent_ends(over_ssh):
    over_ssh.job("pass").wait().ok()
    job = over_ssh.job(WAIT).wait_for("up", 2)
    assert over_ssh.imports == 2
    job.popen.kill()
    over_ssh.await_quiet_nodes()
    over_ssh.job("pass", seconds=0.5).wait().ok()
    over_ssh.await_quiet_nodes()
    assert over_ssh.kept() == []


def test_kept_agents_block_no_step_and_end_with_the_allocation(in_allocation, lab):
    in_allocation.job("pass").wait().ok()
    step = ["srun", "--immediate=30", "--nodes=2", "--gres=gpu:2", "--exclusive", "hostname"]
    assert sorted(lab.run("login", step, in_allocation.env, check=True).stdout.split()) == ["node1", "node2"]
    assert in_allocation.kept()
    lab.run("login", ["scancel", in_allocation.env["SLURM_JOB_ID"]], check=True)
    in_allocation.await_quiet_nodes()
    until(lambda: not in_allocation.kept(), "srun to end")


def test_a_killed_agent_is_reported_plainly(in_allocation):
    result = in_allocation.job("import os, time; os.kill(os.getppid(), 9); time.sleep(60)").wait()
    assert result.returncode == 125 and "agent there" in result.stderr, result
    assert "rankrun-agent" not in result.stderr


def test_other_gpus_or_another_interpreter_get_another_agent(cli):
    def agent(*words, **env):
        code = "import os; print(os.getppid())"
        return cli.run("--hosts=localhost", "--keep-warm=120", "--preload=json", *words, "-c", code, env=env)

    python = f"--python={sys.executable}"
    agents = [
        agent(python),
        agent(),
        agent(CUDA_VISIBLE_DEVICES="1"),
        agent(f"--python={os.path.realpath(sys.executable)}"),
    ]
    for entry in json.loads(cli.run("ps", "--json").ok().stdout):
        cli.run("stop", entry["id"]).ok()
    first, *later = (result.ok().stdout for result in agents)
    assert [pid == first for pid in later] == [True, False, False]
