"""ESPnet's launcher over real sshd, Slurm and MPI."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
from cluster import MPI4PY_ON_MPICH, MPI4PY_ON_OPENMPI
from support.waiting import until

TRAINER = ["--", sys.executable, "trainer.py"]
MODES = {
    "ssh": ["--host", "node2,node1"],
    "slurm": ["--cmd", "utils/slurm.pl", "--num_nodes", "2"],
    "openmpi": ["--cmd", "utils/queue.pl", "--num_nodes", "2"],
    "mpich": ["--cmd", "utils/queue.pl", "--num_nodes", "2"],
}


@pytest.fixture
def launch(cluster, cli, kaldi, programs, tmp_path):
    programs("trainer.py")

    def start(mode, *words):
        variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        if "mpi" in mode:
            pytest.importorskip("mpi4py")
            (tmp_path / "utils/mpirun").symlink_to(shutil.which(f"mpirun.{mode}"))
            (tmp_path / "utils/hydra_pmi_proxy").symlink_to(
                shutil.which("hydra_pmi_proxy")
            )  # sought beside it
            variables |= {
                "OMPI_MCA_orte_tmpdir_base": "/dev/shm",
                "OMPI_MCA_mca_base_env_list": "MPI4PY_MPIABI",
            }
            variables |= MPI4PY_ON_MPICH if mode == "mpich" else MPI4PY_ON_OPENMPI
        (tmp_path / "path.sh").write_text("".join(f"export {name}={it}\n" for name, it in variables.items()))
        command = [sys.executable, "-m", "rankrun.compat.espnet"]
        prefix = cluster.command("login", [], {"PATH": f"{tmp_path}/utils:{os.environ['PATH']}"})
        return cli.start(*MODES[mode], *words, command=command, prefix=prefix)

    yield start
    try:
        until(lambda: not any(map(cluster.processes, cluster.nodes)), "the ranks to end", 30)
    finally:
        cluster.restore()


def seen(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("seen-*"))]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("mode", "flags"), [("ssh", ["--master_addr", "node2"]), ("slurm", []), ("mpich", [])]
)
def test_the_trainers_form_a_group(launch, tmp_path, mode, flags):
    launch(mode, "--ngpu", "0", *flags, *TRAINER, "sum", "a b").wait().ok()
    children = seen(tmp_path)
    assert [(child["sum"], child["words"][1]) for child in children] == [(3, "a b")] * 2
    assert len({child["host"] for child in children} - {"login"}) == 2
    assert not list(tmp_path.glob(".dist_init_*"))


@pytest.mark.parametrize(
    ("mode", "starter", "name"), [("slurm", "srun --export=ALL", "slurm"), ("openmpi", "mpirun -np 2", "mpi")]
)
def test_a_queue_gets_the_originals_words(launch, tmp_path, mode, starter, name):
    launch(mode, "--ngpu", "2", "--master_port", "29533", *TRAINER, "end").wait().ok()
    appended = (
        f"end --ngpu 2 --multiprocessing_distributed true --dist_launcher {name} --dist_master_port 29533"
    )
    assert [" ".join(child["words"]) for child in seen(tmp_path)] == [appended] * 2
    words = " ".join(json.loads((tmp_path / "script-words.json").read_text()))
    words = re.sub(" sh -c .* sh ", " ", words)  # which stops the other tasks after a failure
    assert (
        words == f"--gpu 2 --num_threads 2 --num_nodes 2 run.log {starter} {' '.join(TRAINER[1:])} {appended}"
    )


def test_ranks_follow_the_order_of_the_hosts(launch, tmp_path):
    launch("ssh", "--host", "node2:1,node1:0,node2:0", *TRAINER, "end", "$HOME").wait().ok()
    places = [(child["host"], child["words"][1], child["words"][7]) for child in seen(tmp_path)]
    assert places == [("node2", "$HOME", "1"), ("node1", "$HOME", "0"), ("node2", "$HOME", "0")]


@pytest.mark.parametrize("mode", MODES)
def test_one_failure_stops_the_rest(launch, tmp_path, mode):
    done = launch(mode, *TRAINER, "fail").wait(60)
    assert done.returncode == 1
    assert re.search(r"code:? +3\b", done.stderr), done
    assert "the loss is nan" in done.stderr
    assert not list(tmp_path.glob(".dist_init_*"))


@pytest.mark.parametrize(
    ("mode", "number"), [("ssh", signal.SIGKILL), ("slurm", signal.SIGKILL), ("slurm", signal.SIGHUP)]
)
def test_remote_ranks_die_with_the_launcher(launch, cluster, tmp_path, mode, number):
    started = launch(mode, *TRAINER, "wait")
    until(lambda: len(seen(tmp_path)) == 2)
    started.signal(number)
    assert started.wait().returncode != 0
    until(lambda: not any(map(cluster.processes, cluster.nodes)), "the ranks to end", 30)
