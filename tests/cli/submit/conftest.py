"""Holds a submitted job back for as long as a test wants to edit its project."""

import os
import subprocess

import pytest


class HeldQueue:
    """A stand-in for Slurm: its sbatch keeps the script, and `run` runs that with bash on this machine."""

    def __init__(self, cli, folder):
        self._cli, self._folder, self._count = cli, folder, 0
        for name, body in {"sbatch": 'cat > "$JOB.sh"; echo "${JOB##*/}"', "squeue": "echo 1"}.items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)

    def submit(self, *words, **options):
        """Returns the job's id."""
        self._count += 1
        self._cli.run("submit", *words, env=self.variables_for(self._count), **options).ok()
        return self._count

    def variables_for(self, job):
        return {"PATH": f"{self._folder}:{os.environ['PATH']}", "JOB": f"{self._folder}/{job}"}

    def run(self, job, **options):
        return self._cli.run(self._folder / f"{job}.sh", command=["bash"], **options)


@pytest.fixture
def queue(cli, tmp_path_factory):
    return HeldQueue(cli, tmp_path_factory.mktemp("slurm"))


@pytest.fixture
def project(cli):
    """Writes files into a git repository, and has git track those of the first call."""

    def write(files):
        for name, text in files.items():
            cli.write(text, name)
        if not (cli.folder / ".git").exists():
            for words in (["init", "-q"], ["add", "."]):
                subprocess.run(["git", *words], cwd=cli.folder, check=True, timeout=60)

    return write
