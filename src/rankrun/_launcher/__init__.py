"""The front door for Python: Launcher, and the pickling that takes a function to the ranks and back."""
