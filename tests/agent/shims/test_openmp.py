"""No process of a job leaves OpenMP's file in /dev/shm, and the files of others stay."""

import os
from pathlib import Path

import pytest

# As __kmp_register_library_startup does, which runs again in each fork.
STAND_IN = """
def register():
    open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}", "w").close()
register()
os.register_at_fork(after_in_child=register)
"""
LIBRARY = """
import os, time
began = time.time() - 1
{}
def note():
    file = f"/dev/shm/__KMP_REGISTERED_LIB_{{os.getpid()}}_{{os.getuid()}}"
    if os.path.exists(file) and os.path.getmtime(file) > began:
        with open("registered", "a") as notes:
            print(file, file=notes)
note()
os.register_at_fork(after_in_child=note)
"""
CALLS = """
    import os, rankrun

    def left():
        return sum(map(os.path.exists, open("registered").read().split()))

    with rankrun.Launcher(2, backend=None, preload=["library"]) as launcher:
        for _ in range(8):
            launcher.run(os.getpid)
        print(left() if os.path.exists("registered") else "none")
"""


@pytest.mark.parametrize(
    "runtime", [STAND_IN, pytest.param("import torch", marks=pytest.mark.torch)], ids=["stand-in", "torch"]
)
def test_they_are_removed_after_each_job_and_at_the_end(cli, runtime):
    cli.write(LIBRARY.format(runtime), "site-packages/library.py")
    left = cli.python(cli.write(CALLS), env={"PYTHONPATH": str(cli.folder / "site-packages")}).ok().stdout
    if left == "none\n":
        pytest.skip("this torch has GNU's OpenMP; `make test-older` has the other")
    files = (cli.folder / "registered").read_text().split()
    assert len(files) > 16 and int(left) < 8 and not any(map(os.path.exists, files))


def test_those_of_a_living_process_and_of_earlier_times_stay(cli):
    living, earlier = (
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
        for pid in (os.getppid(), 10**8 + os.getpid())
    )
    try:
        earlier.touch()
        os.utime(earlier, (0, 0))
        cli.run("-n", 1, "--no-python", "touch", living).ok()
        assert living.exists() and earlier.exists()
    finally:
        living.unlink(missing_ok=True)
        earlier.unlink(missing_ok=True)
