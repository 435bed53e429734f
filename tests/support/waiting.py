"""Waiting for a condition, with a deadline."""

import time

import psutil


def until(condition, what="the condition", seconds=60):
    """Poll until `condition()` is true, and return its value."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def alive(process):
    """Whether a pid or a psutil.Process still runs. A zombie does not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
