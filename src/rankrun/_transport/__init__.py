"""Starts an agent on each node, and hands the driver a channel to it. The agent then starts the ranks.

A transport is a row of traits in table.py, a file of the row's name that builds commands, and a connector:

    ssh.py                       stdio.py       a command for each node, whose standard streams are the line
    slurm.py, mpi.py, queue.py   dial_back.py   a launcher gives no such line, so the agents connect back

Both connectors have the nodes run bootstrap.py's script, and keep their books in remote_agents.py.
local.py needs neither, since its agent is a child of this process.
"""
