"""`rankrun doctor`, which runs two jobs with one rank on each node.

In the first, `facts` describes the node. In the second, `tester` forks a process for each end of a trial,
which does the `exercise`. On the launcher's side `rounds` chooses the trials, `findings` says what their
results mean, `layout` makes the text, and `command` runs it all.
"""
