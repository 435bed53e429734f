"""Interrupts a job once both of its ranks are blocked, and tells which of them then saved."""

import signal

NEVER = "--grace=600"  # it would outlast the test's deadline
BEGIN = """
    import atexit, os, signal, socket, sys, threading, time
    import torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    def save():
        print("saved", rank)
    def announce():
        '''Speaks once the main thread stays at one instruction. It keeps deadlocks unproven.'''
        main, places = threading.main_thread().ident, []
        while len(places) < 4 or len(set(places[-4:])) > 1:
            frame = sys._current_frames()[main]
            places.append((frame.f_code, frame.f_lasti))
            time.sleep(0.1)
        print("blocked")
        time.sleep(600)
    watch = threading.Thread(target=announce, daemon=True).start
"""


def interrupt(cli, source, number=signal.SIGINT):
    job = cli.start("-n", 2, NEVER, "--log-dir=logs", cli.write(source))
    job.wait_for("blocked", 2).signal(number)
    return job


def saved(job, number=signal.SIGINT):
    result = job.wait(60)
    assert result.returncode == 128 + number and "SIGKILL" not in result.stderr, result
    return [line for line in result.lines if line.startswith("saved")]
