"""Keeps what rankrun knows of jobs on disk, so that later commands and other jobs can read it.

`state` finds the user's state folder, and `registry` lists in it what is running. A `ledger` in each log
folder says which files are a job's. `tail` reads logs back, `merging` does so by their `times`, and `pruning`
deletes old ones. `history` keeps how each job began and ended, `detached` the console of one that has no
terminal, `away` the way to one on another machine, and `holds` a job's copy of the project.
"""
