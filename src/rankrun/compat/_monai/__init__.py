"""MONAI's test decorators: the caller's side in jobs.py, and the ranks' in rank.py."""

DEFAULT_TIMEOUT = 60.0  # of DistCall
