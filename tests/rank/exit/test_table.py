"""Each program leaves the same files and status under rankrun as under python or torchrun."""

import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support.running import RANKRUN
from support.waiting import until

PROGRAMS = Path(__file__).with_name("programs")
# The caller imports no program, so that the ranks alone write.
CALL = """
import sys, rankrun
name, ranks, preload = sys.argv[1:]
launcher = rankrun.Launcher(int(ranks), backend=None, preload=[preload])
launcher.run(lambda: __import__(name).main())
"""


def kept(names):
    return dict.fromkeys(names.split(), "kept")


WRITTEN = kept(
    "cycle.zip handler.zip class.zip library.zip wrapped.zip table.h5 opened_late "
    "static_object elf_destructor exit_handler cpp_stream c_stream"
)


class Row(NamedTuple):
    program: str
    ranks: int
    status: int
    files: dict[str, str]
    preload: str = "torch"
    unsure: str = ""  # a file that torchrun's own signal races with


ROWS = [
    Row("writers", 1, 0, WRITTEN),
    Row("failing_writers", 1, 1, WRITTEN | kept("checkpoint")),
    Row("children", 1, 0, kept("packed.gz uploaded"), preload="json"),
    Row("early_host", 3, 0, {"log.zip": "kept", "total1": "6", "total2": "6"}),
    Row("failing_peer", 3, 1, kept("finally0 finally1 on_signal"), unsure="finally0"),
]


def command(row, way):
    script = PROGRAMS / f"{row.program}.py"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return {
        "python": [sys.executable, script],
        "torchrun": [sys.executable, *torchrun, f"--nproc-per-node={row.ranks}", script],
        "warm": [*RANKRUN, "-n", row.ranks, "--preload", row.preload, script],
        "cold": [*RANKRUN, "-n", row.ranks, "--cold", script],
        "function": [sys.executable, "-c", CALL, row.program, row.ranks, row.preload],
    }[way]


def marks(row, way):
    if row.preload != "torch":
        return []
    found = [pytest.mark.torch] if way == "warm" else [pytest.mark.torch, pytest.mark.slow]
    if way == "torchrun":
        found.append(pytest.mark.torch_from((2, 8), "without rankrun, freeing a group can deadlock"))
    return found


def works_in(folder):
    return any(process.info["cwd"] == str(folder) for process in psutil.process_iter(["cwd"]))


@pytest.mark.parametrize(
    ("row", "way"),
    [
        pytest.param(row, way, id=f"{row.program}-{way}", marks=marks(row, way))
        for row in ROWS
        for way in ("python" if row.ranks == 1 else "torchrun", "warm", "cold", "function")
    ],
)
def test_the_files_and_the_status_are_the_same(cli, surroundings, contents, row, way):
    result = cli.run(command=command(row, way), env=surroundings)
    until(lambda: not works_in(cli.folder), "the program's children to end")
    files = contents(cli.folder)
    if way == "torchrun" and row.unsure:
        files[row.unsure] = row.files[row.unsure]
    assert (result.returncode, files) == (row.status, row.files), result
