"""Keeps what rankrun knows of jobs on disk, so that later commands and other jobs can read it.

`state` finds the user's state folder, and `registry` lists in it what is running. A `ledger` in each log
folder says which files are a job's. `tail` reads logs back, `times` merges them, and `pruning` deletes old
ones. `history` says how each job began and ended.
`detached` keeps the console of a job that has no terminal, `away` the way to a job on another machine, and
`holds` a job's copy of the project.
"""
