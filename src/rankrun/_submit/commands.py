"""Slurm's own commands."""

import subprocess

from rankrun._errors import StartError

_ANSWER_TIME = 120


def ask(*argv: str, text: bytes = b"") -> tuple[int, str, str]:
    """The exit status, output and complaints."""
    try:
        done = subprocess.run(argv, input=text, capture_output=True, timeout=_ANSWER_TIME)
    except OSError as error:
        return 127, "", f"{argv[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return 124, "", f"{argv[0]} did not answer within {_ANSWER_TIME} s"
    return (
        done.returncode,
        done.stdout.decode(errors="replace").strip(),
        done.stderr.decode(errors="replace").strip(),
    )


def submit(script: str) -> tuple[str, str]:
    """The job's id, and any warning."""
    status, answer, complaints = ask("sbatch", "--parsable", text=script.encode())
    job_id = answer.rpartition("\n")[2].partition(";")[0]
    if status or not job_id.isdigit():
        raise StartError(f"Slurm did not take the job:\n{complaints or answer}")
    return job_id, complaints


def state_of(job_id: str) -> tuple[str, int]:
    """Such as RUNNING, and the script's exit status. GONE if Slurm has forgotten it, or UNKNOWN."""
    status, answer, complaints = ask("squeue", "-h", "-t", "all", "-j", job_id, "-O", "State:40,exit_code:20")
    if status or not answer:
        return ("GONE" if not status or "Invalid job id" in complaints else "UNKNOWN"), 0
    state, code, *_ = [*answer.split(), "0"]
    return state, int(code) >> 8 if code.isdigit() else 0
