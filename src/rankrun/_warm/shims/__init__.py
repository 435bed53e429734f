"""Patches of torch and Python that only a template needs, and each use of their private parts.

They are kept apart since a new release may break any of them. docs/patches.md lists them.
"""
