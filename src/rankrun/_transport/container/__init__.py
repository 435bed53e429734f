"""Runs a node's whole bootstrap script in a container, and with it the agent and the ranks: --image.

image.py   what the image's name means to each runtime, and what the container must see
script.py  the shell text around the bootstrap, which picks a runtime on the node
pyxis.py   the flags with which srun starts the container itself
here.py    the transport of a local job
"""
