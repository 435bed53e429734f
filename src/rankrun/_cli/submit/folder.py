"""Where a submitted job, or each task of an array, keeps its files."""

import os
import re

_OUTPUT = re.compile(r"slurm(?:-(\d+))?\.(?:out|err)")


def outputs(task: str = "") -> tuple[str, str]:
    """The names of the files for standard output and error. They lie at the top: Slurm makes no folders."""
    stem = f"slurm-{task}" if task else "slurm"
    return f"{stem}.out", f"{stem}.err"


def of_task(folder: str, task: str) -> str:
    """That of the ranks' logs and the report."""
    return os.path.join(folder, f"task-{task}") if task else folder


def tasks_with_output(folder: str) -> list[str]:
    """In order. A job that is no array is the task with an empty name."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted({match[1] or "" for match in map(_OUTPUT.fullmatch, names) if match}, key=order)


def order(task: str) -> int:
    return int(task or -1)
