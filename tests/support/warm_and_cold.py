"""Runs one program warm and cold, and compares all that a user could see of the two.

Its libraries are small stand-ins. Each tells, as a rank exits, which process had imported it.
"""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from textwrap import dedent
from typing import NamedTuple

import pytest

# All on one line, so that a stand-in's own lines keep their numbers, and without `open`, which tests patch.
_TRACE = (
    "import atexit as _a, posix as _p; _a.register(lambda born=_p.getpid(), name=__name__: _p.write("
    "_p.open({file!r}, _p.O_WRONLY | _p.O_APPEND), f'{{name}} {{born}} {{_p.getpid()}}\\n'.encode()))"
)
_WORK = "; from time import thread_time as _t; _end = _t() + {}; any(_t() > _end for _ in iter(int, 1))"
_NOTE = "rankrun: each rank imported "

HEAVY = 0.05  # seconds of CPU time; a late import is learned only if it takes a while
# No look ahead goes past this line. Its file shows how often it has happened.
EFFECT = "with open('effects', 'a') as effects: effects.write('x')"


class Seen(NamedTuple):
    """What must not depend on the way in which the ranks start."""

    status: int
    stdout: list[str]
    stderr: list[str]
    files: dict[str, bytes | None]


class Run(NamedTuple):
    seen: Seen
    importers: dict[str, set[int]]  # for each stand-in that a rank has used, the processes that imported it
    fresh: set[str]  # those that some rank has imported itself
    start: dict
    notes: list[str]

    @property
    def shared(self):
        return self.importers.keys() - self.fresh

    @property
    def printed(self):
        return [re.sub(r"^\[rank \d+\] ", "", line) for line in self.seen.stdout]


class Project:
    """A program in `app/`, libraries in `site-packages/`, and a `work/` that is emptied for each run."""

    def __init__(self, cli):
        self.cli, self.root = cli, cli.folder
        self.script, self.work, self._trace = (
            self.root / "app/main.py",
            self.root / "work",
            self.root / "trace",
        )
        self.env = {
            "XDG_STATE_HOME": str(self.root / "state"),
            "PYTHONPATH": str(self.root / "site-packages"),
        }
        self.work.mkdir()
        self._trace.touch()

    def library(self, name, source="", *, seconds=0.0, folder="site-packages"):
        """`name` may be a path in a package, such as `big/__init__`."""
        first = _TRACE.format(file=str(self._trace)) + (_WORK.format(seconds) if seconds else "")
        self.write(f"{folder}/{name}.py", f"{first}\nimport os, sys\n{dedent(source)}")

    def extension(self, name, constructor):
        """Builds a module whose `SEEN` is what this C code leaves in `seen`, as the loader runs it."""
        self.compile(
            f"site-packages/{name.replace('.', '/')}.so", _EXTENSION, name.split(".")[-1], constructor
        )

    def compile(self, file, source, *words):
        if not shutil.which("gcc"):
            pytest.skip("gcc is not installed")
        self.write("source.c", source % words)
        (self.root / file).parent.mkdir(parents=True, exist_ok=True)
        command = ["gcc", "-shared", "-fPIC", "-pthread", "source.c", "-o", file]
        subprocess.run(command, cwd=self.root, check=True, timeout=60)

    def program(self, *parts):
        self.write("app/main.py", "\n".join(["import os, sys", *map(dedent, parts)]))

    def write(self, name, text):
        """Removes stale bytecode too, which Python would take for an edit of the same size and second."""
        self.cli.write(text + "\n", name)
        for cached in (self.root / name).parent.glob(f"__pycache__/{(self.root / name).stem}.*"):
            cached.unlink()

    def run(self, *args, n=2, options=(), env=None, **keywords):
        shutil.rmtree(self.work)
        self.work.mkdir()
        logs = self.root / "logs"
        words = ["-n", n, "--label", "--grace=5", "--log-dir", logs, *options, self.script, *args]
        result = self.cli.run(*words, env=self.env | (env or {}), **{"cwd": self.work} | keywords)
        stderr = result.stderr.splitlines()
        notes = [line for line in stderr if line.startswith(_NOTE)]
        # The report of a failure has times and process ids.
        rest = [it for it in stderr if it.startswith("[rank") or not (result.returncode or it in notes)]
        files = {
            str(path.relative_to(self.work)): path.read_bytes() if path.is_file() else None
            for path in self.work.rglob("*")
        }
        seen = Seen(result.returncode, _by_rank(result.stdout.splitlines()), _by_rank(rest), files)
        return Run(seen, *self.imports(), self.cli.report()["start"], notes)

    def cold(self, *args, status=0, **keywords):
        run = self.run(*args, **keywords | {"options": ["--cold"]})
        assert run.seen.status == status, run.seen
        return run

    def compare(self, *args, runs=2, status=0, **keywords):
        """Returns the warm runs, each of which has been found the same as a cold one."""
        cold, warm = self.cold(*args, status=status, **keywords), []
        for number in range(runs):
            warm.append(run := self.run(*args, **keywords))
            for field, got, expected in zip(Seen._fields, run.seen, cold.seen, strict=True):
                assert got == expected, f"{field} of warm run {number + 1}\nwarm {run.seen}\ncold {cold.seen}"
        return warm

    def imports(self):
        """Returns a Run's `importers` and `fresh`, for the ranks that have exited since the last call."""
        importers, fresh = defaultdict(set), set()
        for name, importer, rank in map(str.split, self._trace.read_text().splitlines()):
            importers[name].add(int(importer))
            fresh.update([name] * (importer == rank))
        self._trace.write_text("")
        return dict(importers), fresh

    def stop_kept(self):
        if (self.root / "state/rankrun").exists():
            for entry in json.loads(self.cli.run("ps", "--json", env=self.env).ok().stdout):
                self.cli.run("stop", entry["id"], env=self.env).ok()


def _by_rank(lines):
    """Keeps the order of each rank's lines."""
    return sorted(lines, key=lambda line: line.partition("]")[0])


@pytest.fixture
def project(cli):
    return Project(cli)


# It declares the little that it needs of Python's stable ABI, since the headers may not be installed.
_EXTENSION = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#define PASTE(name) PyInit_##name
void *PyModule_Create2(void *, int);
int PyModule_AddStringConstant(void *, const char *, const char *);
static struct { long head[5]; const char *name, *doc; long size; void *rest[5]; }
    definition = {{1}, "native", 0, -1};
static const char *seen;
static void *wait_for_ever(void *unused) { for (;;) pause(); }
void *PASTE(%s)(void) {
    void *module = PyModule_Create2(&definition, 3);
    PyModule_AddStringConstant(module, "SEEN", seen ? seen : "");
    return module;
}
__attribute__((constructor)) static void loaded(void) { %s }
"""
