"""Runs Slurm's own commands and reads their answers. Each has a time limit, since a controller can hang."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankrun._base.errors import StartError

# The states of a job that is over.
ENDS = "COMPLETED CANCELLED TIMEOUT DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED BOOT_FAIL"
_ANSWER_TIME = 120


class JobRefused(StartError):
    """Slurm has said no."""


class JobState(NamedTuple):
    """Holds what squeue says of a job, or of one task of an array."""

    name: str  # such as RUNNING
    code: int = 0  # the script's exit status


def ask(
    *argv: str, text: bytes = b"", env: Mapping[str, str] | None = None, timeout: int = _ANSWER_TIME
) -> tuple[int, str, str]:
    """Runs a command with `text` as its input, and returns its exit status, output and complaints."""
    try:
        done = subprocess.run(argv, input=text, env=env, capture_output=True, timeout=timeout)
    except OSError as error:
        return 127, "", f"{argv[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return 124, "", f"{argv[0]} did not answer within {timeout} s"
    return (
        done.returncode,
        done.stdout.decode(errors="replace").strip(),
        done.stderr.decode(errors="replace").strip(),
    )


def would_take(lines: Sequence[str], words: Sequence[str]) -> bool:
    """Tells whether Slurm would take a job with these #SBATCH lines. It submits none."""
    script = "\n".join(["#!/bin/bash", *lines, "true", ""])
    return not ask("sbatch", "--test-only", *words, text=script.encode())[0]


def submit(script: str, words: Sequence[str], env: Mapping[str, str]) -> tuple[str, str]:
    """Submits the script, and returns the job's id and any warning."""
    status, answer, complaints = ask("sbatch", "--parsable", *words, text=script.encode(), env=env)
    job_id = answer.rpartition("\n")[2].partition(";")[0]
    if status or not job_id.isdigit():
        # One that did not answer in time may have taken it after all.
        raise (StartError if status == 124 else JobRefused)(
            f"Slurm did not take the job:\n{complaints or answer}"
        )
    return job_id, complaints


def states_of(job_id: str) -> dict[str, JobState] | None:
    """Returns the state of each task that Slurm still knows, or None if Slurm does not answer.

    A job that is no array has one task, whose name is empty.
    """
    columns = "ArrayTaskID:20,State:40,exit_code:20"
    status, answer, complaints = ask("squeue", "-h", "--array", "-t", "all", "-j", job_id, "-O", columns)
    if status:
        return {} if "Invalid job id" in complaints else None
    rows = ([*line.split(), "", "", ""] for line in answer.splitlines())
    return {
        task if task.isdigit() else "": JobState(name, int(code) >> 8 if code.isdigit() else 0)
        for task, name, code, *_ in rows
    }


def queued() -> set[str] | None:
    """Returns the ids of this user's unfinished jobs and arrays, or None if Slurm does not tell."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # filters
    argv = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A %F"]
    status, answer, _ = ask(*argv, env=env, timeout=30)
    return None if status else set(answer.split())
