"""Lets a submitted job run the code as it was, however the project is edited while the job waits or runs.

A job that ran in a copy would write its results there, beside `__file__`, and miss the data that was not
copied. So it runs in the project, by the real paths, and only what it reads of an edited file is replaced.

On the login node, `choosing` says which files, and `packing` writes them into a folder. Every Python of the
job has that folder on its path, and so runs the sitecustomize from `site`, which gives a `snapshot` to the
patches in `shims`. A shell cannot be patched, so `shell` hands it a copy of its script.
"""
