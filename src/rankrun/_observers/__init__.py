"""The features that watch a job. The driver knows none: a front door passes them in, from standard.py.

Each has a folder. Its messages.py declares what its parts say to each other. Its driver.py subscribes to
those and declares the Observer, which names agent.py and rank.py if the feature needs code on the nodes.
"""
