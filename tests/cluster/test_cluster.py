"""The test cluster does what the fault tests rely on."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.waiting import alive, until

from cluster import Cluster
from cluster.fixtures import require_cluster

pytestmark = pytest.mark.root

READY = ["sh", "-c", "trap 'echo caught; exit 7' TERM; echo ready; read line"]


def start(cluster, host):
    pipe = subprocess.PIPE
    process = subprocess.Popen(cluster.command(host, READY), stdin=pipe, stdout=pipe, text=True)
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.fixture(scope="module")
def own():
    """A cluster to break, beside the shared one."""
    require_cluster()
    with Cluster(2) as running:
        yield running


def test_a_command_keeps_its_folder_signals_and_status(own, tmp_path):
    done = own.run(
        "node2", ["sh", "-c", "echo $(hostname) $PWD $A; kill -HUP $$"], {"A": "b=c"}, cwd=tmp_path
    )
    assert (done.stdout, done.returncode) == (f"node2 {tmp_path} b=c\n", -signal.SIGHUP)
    with start(own, "node1") as process:
        assert [psutil.Process(pid).cmdline() for pid in own.processes("node1")] == [READY]
        process.terminate()
        assert (process.wait(10), process.stdout.read()) == (7, "caught\n")
    assert own.processes("node1") == []
    with start(own, "node1") as process:
        process.kill()
        assert process.stdout.read() == ""


@pytest.mark.parametrize(("harm", "cure"), [("cut", "heal"), ("freeze", "thaw"), ("kill", "restore")])
def test_a_node_falls_silent_and_comes_back(own, harm, cure):
    getattr(own, harm)("node2")
    assert "timed out" in own.run("login", ["ssh", "-o", "ConnectTimeout=1", "node2", "true"]).stderr
    getattr(own, cure)("node2")
    assert own.run("login", ["ssh", "node2", "srun", "-w", "node2", "hostname"]).stdout == "node2\n"


def test_restoring_a_node_frees_slurm_of_its_job(own):
    argv = ["srun", "-N2", "sh", "-c", "echo ready; sleep 600"]
    with subprocess.Popen(
        own.command("login", argv), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as srun:
        assert srun.stdout.readline() == srun.stdout.readline() == b"ready\n"
        own.kill("node2")
        srun.kill()
    own.restore("node2")
    assert own.processes("node2") == []
    assert own.run("login", ["srun", "-N2", "-n8", "true"]).returncode == 0


def test_awkward_networks_and_logins_are_undone(own):
    def look():
        script = "getent hosts node1; ip -4 -brief address | grep -v ^lo; ip route show default"
        done = own.run("login", ["ssh", "node1", script])
        return done.stdout, done.stderr

    plain = look()
    with own.own_name_on_loopback(), own.second_interface() as addresses, own.login_noise():
        output, errors = look()
        assert output.startswith("Loading modules\nno newline127.0.1.1")
        assert output.index(addresses["node1"]) < output.index(own.address("node1")) < output.index("default")
        assert errors.startswith("Authorised use only.")
        assert "timed out" in own.run("login", ["ssh", "-o", "ConnectTimeout=1", addresses["node1"]]).stderr
    assert look() == plain


def test_everything_ends_with_a_killed_owner():
    require_cluster()
    code = (
        "from cluster import Cluster; c = Cluster(1); c.up()\n"
        "c.run('node1', ['sh', '-c', 'setsid sleep 600 >&- 2>&- &'])\n"
        "print(c.holders['switch'], flush=True); input()"
    )
    tests, pipe = Path(__file__).parents[1], subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], cwd=tests, stdin=pipe, stdout=pipe) as owner:
        everything = psutil.Process(int(owner.stdout.readline())).children(recursive=True)
        wanted = {"sshd", "slurmd", "sleep"}  # the last may not have been executed yet
        until(lambda: wanted <= {process.name() for process in everything if alive(process)}, wanted)
        owner.kill()
    assert psutil.wait_procs(everything, timeout=10)[1] == []
