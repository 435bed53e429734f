"""Jobs whose nodes each start their own rankrun, as under torchrun's flags, srun or mpirun.

One of them coordinates: it runs the same RestartLoop as any job, with a RelayNode for each of the others.
Those run a Relay, which keeps its own program and logs. They share no secret, so only status travels.
"""
