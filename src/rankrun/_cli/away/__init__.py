"""Runs jobs that need no terminal (--detach), and commands from another machine (--on).

`detach` forks the driver off. `sending` takes the project and rankrun to a host with a job of one rank, whose
program is `arrival`. Then it is `calling` that host's rankrun, which is `serving` one errand for each login.
"""
