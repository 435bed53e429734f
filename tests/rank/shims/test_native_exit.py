"""glibc's list of exit handlers is where the shim looks, and loses only the chosen library's."""

import platform
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="needs glibc and a C compiler"
)
SOURCE = """
#include <stdio.h>
#include <stdlib.h>
static void say(void) { puts(NAME); }
void add(void) { atexit(say); }
"""


@pytest.mark.parametrize(("prefix", "left"), [("libone", ["two"]), ("libabsent", ["two", "one"])])
def test_one_librarys_handlers_are_dropped_from_among_anothers(cli, prefix, left):
    source = cli.write(SOURCE, "library.c")
    for name in ("one", "two"):
        build = ["cc", "-shared", "-fPIC", f'-DNAME="{name}"', "-o", f"lib{name}.so", source]
        subprocess.run(build, cwd=cli.folder, check=True, timeout=120)
    script = cli.write(f"""
        import ctypes
        from rankrun._rank.shims import native_exit

        one, two = ctypes.CDLL("./libone.so"), ctypes.CDLL("./libtwo.so")
        for turn in range(50):  # more than one block of the list
            one.add(), two.add()
        handlers = native_exit.handlers_of({prefix!r})
        one.add()
        native_exit.drop(handlers)
    """)
    assert cli.python(script).ok().stdout.split() == ["one", *left * 50]


@pytest.mark.torch
def test_torchs_handlers_are_found(plain_torch):
    plain_torch.check("""
        from rankrun._rank.shims import native_exit

        assert len(native_exit.handlers_of("libtorch")) > 20
    """)
