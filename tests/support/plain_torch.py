"""Runs code beside a torch that rankrun has not patched, in forks of one process that imports torch once.

The tests of the shims need that: each patches torch for good, or must see how it behaves unpatched.
"""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from datetime import timedelta
from importlib import metadata
from pathlib import Path

import pytest

_DEADLINE = 60


def torch_version():
    return tuple(map(int, metadata.version("torch").split(".")[:2]))


class PlainTorch:
    """The code finds `torch`, `dist`, `RANK`, `start_group` and `until`, and runs in a folder of its own."""

    def __init__(self, new_folder):
        self._new_folder = new_folder
        argv = [sys.executable, "-m", "support.plain_torch"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self._server = subprocess.Popen(
            argv,
            **pipes,
            env=env,
            text=True,
            cwd=Path(__file__).parents[1],
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate(timeout=_DEADLINE)

    def skip_from(self, version, why):
        if torch_version() >= version:
            pytest.skip(why)

    def check(self, source, ranks=1, status=0):
        """Runs the code on each rank, and fails unless all end with this status.

        A rank skips Python's finalization, unless the code calls sys.exit.
        """
        folder = self._new_folder()
        print(json.dumps([textwrap.dedent(source), ranks, str(folder)]), file=self._server.stdin, flush=True)
        statuses = json.loads(self._server.stdout.readline())
        assert statuses == [status] * ranks, f"statuses {statuses}\n" + (folder / "output").read_text()


def _serve():
    import torch

    for line in sys.stdin:
        source, size, folder = json.loads(line)
        pids = [os.fork() or _run(torch, source, rank, size, folder) for rank in range(size)]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True)


def _run(torch, source, rank, size, folder):
    def start_group():
        place = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": size}
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=50), **place)

    def until(condition):
        while not condition():  # the alarm is its deadline
            time.sleep(0.005)

    signal.alarm(_DEADLINE)
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    script = Path(f"rank{rank}.py").absolute()
    script.write_text(source)  # for the lines of a traceback
    names = vars(sys.modules["__main__"])
    names.update(torch=torch, dist=torch.distributed, RANK=rank, start_group=start_group, until=until)
    try:
        exec(compile(source, script, "exec"), names)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _serve()
