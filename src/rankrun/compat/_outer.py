"""Reads and replaces the variables that an enclosing job has given this process.

The driver keeps them from its own ranks, but an adapter's mere child process should inherit them.
"""

import os

from rankrun._environ.job_variables import without_outer_job


def job_variables() -> dict[str, str]:
    others = without_outer_job(os.environ)
    return {name: value for name, value in os.environ.items() if name not in others}


def replace_job_variables(variables: dict[str, str]) -> None:
    for name in job_variables():
        del os.environ[name]
    os.environ.update(variables)
