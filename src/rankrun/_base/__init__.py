"""Plumbing that knows nothing of jobs: errors, text, files, /proc and the kernel's process controls."""
