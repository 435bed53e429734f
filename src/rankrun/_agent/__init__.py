"""The process on each node that starts its ranks, carries their streams, and leaves nothing of them behind.

It outlives any rank, and cleans up even when the driver is gone. It uses only the standard library and never
unpickles, so it starts quickly and cannot be broken by the program's libraries.
"""
