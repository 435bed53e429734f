"""Holds what knows nothing of jobs: errors, text, files, /proc and the kernel's process controls.

Every process of a job imports some of it, so it uses only light parts of the standard library.
"""
