"""Implements the rankrun command, the front door for scripts, modules and other programs.

`main` picks a subcommand or a job. For a job, `syntax` reads the words by the table in `flags`, `parser`
makes options and a program of them, and `run` hands those to the driver.
"""
