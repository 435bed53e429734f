"""Patches of torch and Python that every rank needs, and each use of their private parts.

They are kept apart since a new release may break any of them. docs/patches.md lists them.
"""
