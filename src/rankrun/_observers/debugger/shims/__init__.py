"""The changes to Python's breakpoint() and pdb that put a rank's prompt on the user's terminal.

They are kept apart since a new release may break any of them. docs/patches.md lists them.
"""
