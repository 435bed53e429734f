"""Proves deadlocks, and tells of stalls."""
