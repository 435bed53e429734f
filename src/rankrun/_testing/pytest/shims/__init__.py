"""Holds all that the plugin patches, or uses without a promise, in pytest, pluggy and other plugins.

pytest has no public way to collect in one process and run single tests in its forks. Each module says what
it relies on and for which versions, and has a test that fails when upstream changes that.
"""
