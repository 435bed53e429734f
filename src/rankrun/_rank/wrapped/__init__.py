"""Gives a Python program behind a shell script, `uv run` or any other command what a Python rank has.

A command's PYTHONPATH begins with `site`, so every Python below it runs the sitecustomize there. Any of them
may be only a helper, so that does no more than to set the two hooks of shims/wrapped_python.py. They load
`main` in a Python that starts a process group as this rank, or that ends with an exception.
"""
