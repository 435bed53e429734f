"""Implements `rankrun ps`, `top`, `stacks`, `logs`, `report` and `stop`, which act on a job from outside.

`commands` reads the words, and `finding` says which job they mean. One on another machine is asked there
(`remote`), and a submitted one through Slurm (`batch`). The rest is a file for each command.
"""
