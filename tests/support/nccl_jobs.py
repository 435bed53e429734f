"""Runs jobs that use NCCL: on a real GPU under `make gpu`, which sets REAL_GPU, and else on the stand-in."""

import functools
import os
import subprocess
import sys
import textwrap
from importlib import metadata, util
from pathlib import Path

import pytest

from support.running import ROOT, Runner

REAL = bool(os.environ.get("REAL_GPU"))
# The first test compiles the stand-in.
MARKS = [pytest.mark.slow, pytest.mark.torch, pytest.mark.timeout(600)]
# The watchdog aborts 0.4 s after a failure, and not 60 s.
HASTY_WATCHDOG = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100", "TORCH_NCCL_COORD_CHECK_MILSEC": "100"}

_IMPORTS = "import json, os, sys, time, torch, torch.distributed as dist; from gpu_rank import *\n"
_VARIABLES = {
    "PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests/support'}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


class NcclRunner(Runner):
    """It needs no installed rankrun, and its scripts can import `gpu_rank`."""

    def start(self, *words, env=None, command=(sys.executable, "-m", "rankrun"), **options):
        own = {"TORCH_FR_DUMP_TEMP_FILE": str(self.folder / "trace-")}
        return super().start(*words, env=_VARIABLES | own | (env or {}), command=command, **options)

    def script(self, source):
        """Writes script.py, after one line of the usual imports."""
        return self.write(_IMPORTS + textwrap.dedent(source).lstrip("\n"))

    def place(self, text):
        """Returns script.py:N for the one line that holds the text."""
        lines = (self.folder / "script.py").read_text().splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if text in line)
        return f"script.py:{number}"

    def job(self, source, *words, ranks=3, env=None):
        return self.start("-n", ranks, "--log-dir", "logs", *words, self.script(source), env=env)

    def without_rankrun(self, source, port, ranks=1, env=None):
        """Returns the started ranks. They show torch's behaviour alone."""
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        script = self.script(source)
        return [
            self.start(script, command=[sys.executable], env={**shared, "RANK": str(rank), **(env or {})})
            for rank in range(ranks)
        ]

    def causes(self):
        return [(cause["kind"], cause["ranks"]) for cause in self.report()["causes"]]


@functools.cache
def cards():
    """Counts them in another process, since CUDA would leave descriptors open in this one."""
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code], timeout=120))


def one_host(ranks=3):
    """The variables with which ranks talk as within one machine, where a peer's end goes unnoticed."""
    if REAL and cards() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return {"ONE_HOST": "1"}


@functools.cache
def _compile_stand_in():
    subprocess.run([sys.executable, ROOT / "tests/support/nccl_stand_in.py"], check=True, timeout=500)


def is_a_cuda_build():
    """Tells without importing torch."""
    return Path(util.find_spec("torch").origin).with_name("lib").joinpath("libtorch_cuda.so").exists()


def need_the_stand_in():
    if not metadata.version("torch").startswith("2.13."):
        pytest.skip("the stand-in for NCCL is built on the headers of torch 2.13")
    _compile_stand_in()


@pytest.fixture
def nccl(tmp_path):
    if not REAL:
        need_the_stand_in()
    with NcclRunner(tmp_path) as runner:
        yield runner
