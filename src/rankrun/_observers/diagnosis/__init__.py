"""Finds deadlocks, which it proves, and stalls, which it reports."""
