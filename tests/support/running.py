"""Runs the rankrun command as a user would, always with a deadline."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import psutil

from support.waiting import until

ROOT = Path(__file__).resolve().parents[2]
RANKRUN = [str(Path(sys.executable).with_name("rankrun"))]
DEADLINE = 120
CHATTER = re.compile(r"^(\[rank \d+\] )?\[Gloo\] Rank \d+ is connected to .*\n", re.M)  # of torch 2.8, say


class Result(NamedTuple):
    """Bytes that are not UTF-8 survive in the texts: `os.fsencode` gives them back."""

    returncode: int
    stdout: str
    stderr: str

    def ok(self):
        assert self.returncode == 0, self
        return self

    @property
    def lines(self):
        """Those of standard output, sorted, since ranks print in any order."""
        return sorted(self.stdout.splitlines())

    def __repr__(self):
        return f"exit {self.returncode}\n-- stdout\n{self.stdout[-3000:]}\n-- stderr\n{self.stderr[-5000:]}"


class Started:
    """A command in the background, in a session of its own. Its output goes to files, unless redirected."""

    def __init__(self, argv, **options):
        self._files = {name: tempfile.TemporaryFile("ab+") for name in ("stdout", "stderr")}  # noqa: SIM115
        defaults = {"stdin": subprocess.DEVNULL, "start_new_session": True, **self._files}
        self.popen = subprocess.Popen(argv, **defaults | options)
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._so_far("stdout")

    @property
    def stderr(self):
        return self._so_far("stderr")

    def wait_for(self, text, count=1, timeout=DEADLINE):
        """Until `text` has appeared `count` times in the two streams together."""

        def appeared():
            ended = self.popen.poll() is not None
            found = (self.stdout + self.stderr).count(text) >= count
            assert found or not ended, f"it ended before printing {text!r} {count} times: {self._result()!r}"
            return found

        with self._showing_output():
            until(appeared, f"{text!r} to be printed {count} times", timeout)
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def wait(self, timeout=DEADLINE):
        with self._showing_output():
            self.popen.wait(timeout)
        return self._result()

    def close(self):
        with self.popen:
            self.popen.kill()
        for file in self._files.values():
            file.close()

    @contextlib.contextmanager
    def _showing_output(self):
        try:
            yield
        except (AssertionError, subprocess.TimeoutExpired) as error:
            raise AssertionError(f"{error}\n{self._result()!r}") from None

    def _result(self):
        return Result(self.popen.returncode, self.stdout, self.stderr)

    def _so_far(self, name):
        fd = self._files[name].fileno()
        return CHATTER.sub("", os.fsdecode(os.pread(fd, os.fstat(fd).st_size, 0)))


class Runner:
    """Runs commands in `folder`.

    Keywords of `run` and `start`: `env` adds variables (None removes one); `prefix` goes before the
    command, as in `cluster.command("login", [])`; `command` replaces rankrun; the rest are Popen's.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._started:
            self._started.pop().close()

    def write(self, source, name="script.py"):
        """Write a file, without the indentation that its lines share, and return its name."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return name

    def start(self, *words, env=None, prefix=(), command=RANKRUN, **options):
        argv = [word if isinstance(word, bytes) else str(word) for word in (*prefix, *command, *words)]
        variables = {
            name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None
        }
        self._started.append(Started(argv, **{"cwd": self.folder, "env": variables} | options))
        return self._started[-1]

    def run(self, *words, timeout=DEADLINE, input=None, **options):
        if input is None:
            return self.start(*words, **options).wait(timeout)
        started = self.start(*words, stdin=subprocess.PIPE, **options)
        started.popen.communicate(os.fsencode(input), timeout)
        return started.wait(timeout)

    def python(self, *words, **options):
        return self.run(*words, command=[sys.executable], **options)

    def report(self, log_dir="logs"):
        return json.loads((self.folder / log_dir / "report.json").read_text(encoding="utf-8"))
