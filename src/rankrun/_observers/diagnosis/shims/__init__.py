"""The private parts of torch and Python that show what a rank is waiting for.

They are kept apart since a new release may break any of them. docs/patches.md lists them.
"""
