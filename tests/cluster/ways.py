"""Each way to put three ranks on two nodes of the test cluster, from its login node."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from cluster.kubernetes import IMAGE

QUEUE_COMMAND = str(Path(__file__).with_name("slurm.pl"))


class Way(NamedTuple):
    words: tuple[str, ...]  # rankrun's options
    around: tuple[str, ...] = ()  # the command that rankrun runs under

    def start(self, cli, cluster, *words, env=None, **options):
        return cli.start(*self.words, *words, prefix=cluster.command("login", self.around, env), **options)

    def run(self, cli, cluster, *words, env=None, **options):
        return cli.run(*self.words, *words, prefix=cluster.command("login", self.around, env), **options)


class StdioWay(Way):
    """Its agents do not dial back, and so have no ticket."""


_HOSTS = ("--hosts", "node1:2,node2")
WAYS = {
    "ssh": StdioWay(_HOSTS),
    "slurm": Way((), ("salloc", "--quiet", "--no-kill", "--nodelist=node[1-2]", "--ntasks=3")),
    "openmpi": Way((*_HOSTS, "--via", "mpi", "--cmd", "mpirun.openmpi")),
    "mpich": Way((*_HOSTS, "--via", "mpi", "--cmd", "mpirun.mpich")),
    "queue": Way(("--via", "queue", "--cmd", QUEUE_COMMAND, "--nnodes", "2", "-n", "3")),
}
SSH = WAYS["ssh"]
# These need the test Kubernetes. Only tests/transport/kubernetes/test_real_cluster.py starts that.
POD_WAYS = {"kubernetes": StdioWay(("--via", "kubernetes", "--image", IMAGE, "--nnodes", "2", "-n", "3"))}

# Each rank leaves a child in a session of its own, says where it is, and runs until a file appears.
WAITER = """
import os, socket, subprocess, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(f"rank {os.environ['RANK']} is on {socket.gethostname()}.")
while not os.path.exists("finish"):
    time.sleep(0.05)
child.kill()
"""
# Each rank names its attempt and its host, and runs until a file appears.
UNTIL_GO = """
import os, socket, time
env = os.environ
print("attempt", env["TORCHELASTIC_RESTART_COUNT"], "of", env["WORLD_SIZE"], socket.gethostname())
while not os.path.exists("go"):
    time.sleep(0.01)
"""


def each_way(*names):
    return pytest.mark.parametrize("way", [pytest.param(WAYS[name], id=name) for name in names or WAYS])


def hosts_of_waiters(job, ranks=3):
    """Waits until all ranks of WAITER run, and gives the host of each."""
    job.wait_for(" is on ", ranks)
    return [host for _, host in sorted(re.findall(r"rank (\d) is on (\w+)\.", job.stdout))]


def interpreter(cli, on_node2):
    """Returns the option for an interpreter that is the usual one, except on node2."""
    cli.write(
        f'#!/bin/sh\n[ $(hostname) = node2 ] && exec {on_node2} "$@"\nexec {sys.executable} "$@"\n', "python"
    )
    (cli.folder / "python").chmod(0o755)
    return "--python=./python"
