"""Finds out what the machine, and the launcher around a process, say about it.

The driver, agents and ranks all need this, and ranks need it under other launchers too, for current().

    placement, launchers, ancestry   which launcher started this process, and as which rank
    slurm, slurm_gpus, hostlist      the allocation and the step
    master, pmi, pmix                agreeing on rank 0's address through an MPI launcher
    gpus, devices, network           the machine
    job_variables                    which variables belong to a rank, and which to a machine
"""
