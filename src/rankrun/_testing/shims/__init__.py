"""Holds all that tests on ranks use without a promise in unittest, coverage.py, CPython and torch.

Each module says what it relies on and for which versions, and has a test that fails when upstream changes
that. What concerns pytest is in `pytest/shims`.
"""
