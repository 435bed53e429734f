"""Waiting for a condition, with a deadline."""

import time

import psutil


def until(condition, what="the condition", seconds=60, pause=0.05):
    """Poll until `condition()` is true, and return its value. `pause` is the longest between two tries."""
    deadline, wait = time.monotonic() + seconds, pause / 25
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s in vain for {what}")
        time.sleep(wait)
        wait = min(wait * 1.5, pause)
    return value


def alive(process):
    """Whether a pid or a psutil.Process still runs. A zombie does not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
