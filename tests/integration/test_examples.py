"""The programs in examples/. Each checks its own result, and prints it with the number of ranks."""

import json
import sys

import pytest
from cluster import MPI4PY_ON_OPENMPI
from support.running import ROOT

pytestmark = pytest.mark.timeout(400)

EXAMPLES = ROOT / "examples"
MPI_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]


def result_of(run):
    lines = [line for line in run.stdout.splitlines() if line.startswith("result on ")]
    assert len(lines) == 1, run
    return lines[0]


@pytest.mark.parametrize(
    ("name", "library", "unshared"),
    [
        ("hf_trainer.py", "transformers", None),
        ("hf_accelerate.py", "accelerate", "datasets"),
        ("lightning_fit.py", "lightning", "lightning"),
        ("fsdp_checkpoint.py", "torch", None),
    ],
)
def test_torch_programs_give_one_result_warm_cold_and_under_torchrun(cli, name, library, unshared):
    def program(folder):
        return [EXAMPLES / name, *([folder] if "checkpoint" in name else [])]

    assert json.loads(cli.run("--dry-run", "--json", *program("none")).ok().stdout)["start"] == "warm"
    warm = cli.run("-n", 2, "--log-dir=logs", *program("warm")).ok()
    assert {"torch", library} <= set(cli.report()["start"]["preloaded"])
    # Whether the import that cannot be shared is long enough for its note depends on the machine's speed.
    assert "rankrun:" not in warm.stderr.replace(f"rankrun: each rank imported {unshared} itself", ""), warm
    assert result_of(warm).startswith("result on 2 ranks: ")
    assert result_of(cli.run("-n", 2, "--cold", *program("cold")).ok()) == result_of(warm)
    # Its exit status is not ours to check: torch can abort a rank that has finished.
    assert result_of(cli.run("--nproc-per-node", 2, *program("peer"), command=TORCHRUN)) == result_of(warm)


@pytest.mark.parametrize(
    ("name", "options", "result"),
    [
        ("jax_mean.py", ["--framework", "jax"], "mean 1.0"),
        ("paddle_regression.py", ["--framework", "paddle"], "weights [2.0, -3.0, 0.5]"),
        ("mpi_pi.py", ["--mpi-ranks"], "pi 3.14159265"),
    ],
)
def test_other_frameworks(cli, name, options, result):
    run = cli.run("-n", 3, *options, EXAMPLES / name, env=MPI_AS_ROOT | MPI4PY_ON_OPENMPI).ok()
    assert result_of(run) == f"result on 3 ranks: {result}"
