"""What an agent knows of CPython's private parts. docs/patches.md lists each."""
