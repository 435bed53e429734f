"""Launcher in a real Jupyter kernel."""

import json
import os
import signal
import tempfile

import pytest
from jupyter_client.manager import KernelManager
from support.running import DEADLINE, ROOT
from support.waiting import alive, until

SLEEPER = """
import os, time, rankrun

def sleep():
    print("pid", os.getpid())
    time.sleep(600)

launcher = rankrun.Launcher(2, backend=None)
launcher.run(sleep)
"""


class Kernel:
    def __init__(self, manager, client):
        self._group, self._client = manager.provisioner.pgid, client

    def interrupt(self):
        os.killpg(self._group, signal.SIGINT)  # as Jupyter's stop button does

    def run(self, code, on_output=lambda text: None):
        """The reply, and what appeared in the cell."""
        shown = []

        def show(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])
                on_output("".join(shown))

        reply = self._client.execute_interactive(
            code, timeout=DEADLINE, output_hook=show, stop_on_error=False
        )
        return reply["content"], "".join(shown)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("kernel")
    with tempfile.TemporaryDirectory() as sockets:  # the path of a socket must be short
        manager = KernelManager(kernel_name="python3", transport="ipc", ip=f"{sockets}/kernel")
        env = {**os.environ, "IPYTHONDIR": str(tmp_path)}
        env.pop("PYTEST_CURRENT_TEST")  # which would make the kernel handle its output differently
        manager.start_kernel(cwd=tmp_path, env=env)
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(DEADLINE)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def test_the_example_runs_and_its_ranks_print_in_the_cell(kernel):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        reply, shown = kernel.run("".join(cell["source"]))
        assert reply["status"] == "ok", reply
    *of_ranks, last = shown.splitlines()
    assert sorted(line.rpartition("] ")[2] for line in of_ranks) == [
        f"rank {n} of 2 is training" for n in (0, 1)
    ]
    assert last.startswith("result on 2 ranks: ")


def test_an_interrupt_stops_the_ranks_and_leaves_the_kernel_usable(kernel):
    pids = []

    def interrupt_once_both_run(shown):
        if shown.count("pid") == 2 and shown.endswith("\n") and not pids:
            pids.extend(int(line.split()[-1]) for line in shown.splitlines())
            kernel.interrupt()

    reply, _ = kernel.run(SLEEPER, interrupt_once_both_run)
    assert (reply["ename"], len(pids)) == ("KeyboardInterrupt", 2)
    until(lambda: not any(map(alive, pids)), "the ranks to end", 2)
    assert kernel.run("print(launcher.run(lambda: rankrun.current().rank))")[1] == "[0, 1]\n"


def test_a_failure_shows_the_line_of_the_cell(kernel):
    kernel.run("import rankrun\ndef divide():\n    return 1 / rankrun.current().rank")
    reply, _ = kernel.run("rankrun.Launcher(2, backend=None).run(divide)")
    assert reply["ename"] == "JobFailed"
    assert "ZeroDivisionError" in reply["evalue"]
    assert "return 1 / rankrun.current().rank" in reply["evalue"]
