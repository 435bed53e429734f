"""Any input gives a result or a clear error, within a cap on time and memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rankrun._base.errors import UsageError
from rankrun._environ import hostlist, slurm
from rankrun._plan import hostfile


@pytest.mark.slow
@pytest.mark.parametrize("parser", ["frames", "handshakes", "hostlists", "hostfiles", "slurm"])
def test_nonsense_is_accepted_or_refused(parser):
    argv = [sys.executable, Path(__file__).with_name("fuzzers.py"), parser]
    argv += ["0", "500"] if parser == "handshakes" else []
    done = subprocess.run(argv, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    assert min(outcomes["accepted"], outcomes["refused"]) > 100


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("x" * 250 + "[1-999999]", "255 characters", id="long names"),
        pytest.param("[1]" * 256, "255 characters", id="many groups"),
        pytest.param("a," * 2_000_001, "4,000,000 characters", id="long list"),
    ],
)
def test_the_limits_of_a_hostlist(text, limit):
    with pytest.raises(UsageError, match=limit):
        hostlist.expand(text)


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        pytest.param(b"\r" * 2_000_001, "2,000,000 lines", id="many lines"),
        pytest.param(b"a\n" + b"a," * 50_001, ":2: A line may have 100,000 characters", id="long line"),
    ],
)
def test_the_limits_of_a_hostfile(tmp_path, data, limit):
    (tmp_path / "hosts").write_bytes(data)
    with pytest.raises(UsageError, match=limit):
        hostfile.read_hostfile(tmp_path / "hosts")


def test_the_limit_of_a_slurm_count():
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a", "SLURM_TASKS_PER_NODE": "1000001"}
    with pytest.raises(UsageError, match=r"SLURM_TASKS_PER_NODE=1000001 .* 1,000,000 tasks"):
        slurm.allocation(env)
