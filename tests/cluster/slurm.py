"""Asks and steers the test cluster's Slurm about a job that `rankrun submit` gave it."""

import re

from support.waiting import until


def slurm(lab, *words):
    done = lab.run("login", words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def state(lab, job_id):
    return slurm(lab, "squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T")


def submitted(job):
    return re.search(r"Submitted job (\d+)", job.wait_for("Submitted job").stderr + job.stdout)[1]


def hasten(lab, job_id):
    """Slurm holds a requeued job back until its old credential has expired, and then some more."""
    until(lambda: state(lab, job_id) == "PENDING", "the job to be queued again")
    ended = int(slurm(lab, "date", "+%s"))
    until(lambda: int(slurm(lab, "date", "+%s")) > ended + 1, "its credential's second to pass")
    slurm(lab, "scontrol", "update", f"JobId={job_id}", "StartTime=now")
