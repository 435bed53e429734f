"""Runs a job: reaches its agents, follows its ranks, and says how it ended."""
