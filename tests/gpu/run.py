"""`make gpu`: runs tests/gpu and tests/nccl on real GPUs. Where there is none it says so, and succeeds.

It installs and downloads nothing. It needs one NVIDIA card, in the default compute mode, and a Python with
a CUDA build of torch, cloudpickle, psutil, pytest, pytest-timeout and pytest-xdist. That is the first with
such a torch of: the one that runs this (`make gpu PYTHON=...`), .venv's, and `python`.

`make test-all` runs the same tests on a stand-in. They have run on one H100 with torch 2.11 and NCCL 2.28,
and those that need several cards have not.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 440
NEEDED = ["cloudpickle", "psutil", "pytest", "pytest_timeout", "xdist"]
DESCRIBE = """
import torch
assert torch.cuda.is_available() and torch.distributed.is_nccl_available()
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__},", end=" ")
print("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
"""


def ask(python, code):
    return subprocess.run([python, "-c", code], capture_output=True, text=True, timeout=120, check=False)


def run_tests(python, words, variables):
    """Returns pytest's status. At the limit it is interrupted, so that it still prints what failed."""
    workers = min(6, max(2, len(os.sched_getaffinity(0)) // 3))
    command = [python, "-m", "pytest", "-p", "xdist.plugin", "-p", "pytest_timeout", "-n", str(workers)]
    command += ["-v", "-ra", "tests/gpu", "tests/nccl", *words]
    own = {"PYTHONPATH": str(ROOT / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | own | variables) as tests:
        try:
            return tests.wait(SECONDS)
        except subprocess.TimeoutExpired:
            print(f"\nThe tests have taken {SECONDS} s, and are stopped.", flush=True)
            tests.send_signal(signal.SIGINT)
            return tests.wait()


def main():
    pythons = filter(None, map(shutil.which, [sys.executable, ROOT / ".venv/bin/python", "python"]))
    for python in dict.fromkeys(pythons):
        if (found := ask(python, DESCRIBE)).returncode == 0:
            print(f"{python}: {found.stdout}", flush=True)
            if (imported := ask(python, f"import {', '.join(NEEDED)}")).returncode:
                return f"{imported.stderr.splitlines()[-1]}. The tests need {', '.join(NEEDED)}."
            return run_tests(python, sys.argv[1:], {"REAL_GPU": "1"})
    print("Skipped: no Python here has a torch that sees a GPU. To name one: make gpu PYTHON=...")
    return 0


if __name__ == "__main__":
    sys.exit(main())
