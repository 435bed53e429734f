"""`make gpu` itself."""

import subprocess
import sys

import pytest
from support.nccl_jobs import REAL
from support.running import ROOT


@pytest.mark.slow
@pytest.mark.skipif(REAL, reason="it is running")
def test_it_skips_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    said = subprocess.check_output([sys.executable, ROOT / "tests/gpu/run.py"], text=True, timeout=120)
    assert said.startswith("Skipped: no Python here has a torch that sees a GPU")
