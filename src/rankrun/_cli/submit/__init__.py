"""Runs a command line as a Slurm batch job: `rankrun submit`.

On the login node, `main` hands a `script` to sbatch, and with --wait goes on `waiting`. On the first node of
the job, the script calls rankrun again, which enters `in_job`.
"""
