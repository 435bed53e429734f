"""Works out which rank runs where, and what to preload, from options, hostfiles and Slurm's variables.

It contacts no host and changes nothing, so that --dry-run can print all of it.
"""
