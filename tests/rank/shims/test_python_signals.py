"""A signal that comes during a native call which then fails."""

import subprocess
import sys

import pytest

# libc's system() waits through a signal. ctypes then fails to convert its result, and runs no Python code.
SOURCE = """
import ctypes, os, signal, sys, threading, time
from rankrun._rank.shims.python_signals import check_at_every_error

def interrupt(reader, writer):
    os.read(reader, 1)
    if sys.argv[1] == "checked":
        check_at_every_error()
    signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
    os.write(writer, b"\\n")

def save():
    print("saved")

(started, start), (proceed, allow) = os.pipe(), os.pipe()
os.dup2(start, 8), os.dup2(proceed, 9)
signal.signal(signal.SIGUSR1, signal.default_int_handler)
threading.Thread(target=interrupt, args=(started, allow)).start()
system = ctypes.CDLL(None).system
system.restype = len
try:
    system(b"echo >&8; read line <&9")
finally:
    save()
"""


@pytest.mark.parametrize(("way", "printed"), [("plain", ""), ("checked", "saved\n")])
def test_the_handler_raises_before_the_finally_and_not_inside_it(way, printed):
    done = subprocess.run([sys.executable, "-c", SOURCE, way], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr.splitlines()[-1]) == (printed, "KeyboardInterrupt"), done
