"""Holds the patches of Python that a frozen job needs."""
