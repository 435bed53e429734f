"""Tells the time-outs that a program may mean to meet from those that only guard against a hang."""

SHORT_TIMEOUT = 300.0
harness_timeouts: set[float] = set()  # those that a test harness has set, and not the program


def may_be_caught(timeout: float) -> bool:
    """A program that sets a time-out this short may mean to meet it, and to go on."""
    return timeout <= SHORT_TIMEOUT and timeout not in harness_timeouts
