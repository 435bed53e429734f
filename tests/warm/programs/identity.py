"""Prints what a program can see of the interpreter that runs it."""

import gc
import json
import os
import signal
import sys
import threading
import warnings

import numpy

spec = globals()["__spec__"]
seen = {
    "argv": sys.argv,
    "orig_argv": sys.orig_argv[1:],
    "path": sys.path,
    "cwd": os.getcwd(),
    "globals": sorted(globals()),
    "main": [__name__, globals().get("__file__"), __package__, spec and spec.name, __doc__],
    "loader": getattr(__loader__, "__name__", type(__loader__).__name__),
    "is_main": vars(sys.modules["__main__"]) is globals(),
    "flags": list(sys.flags),
    "gc": [gc.isenabled(), gc.get_threshold()],
    "threads": [thread.name for thread in threading.enumerate()],
    "main_thread": [
        threading.main_thread().ident == threading.get_ident(),
        threading.main_thread().native_id == os.getpid(),
    ],
    "handlers": [str(signal.getsignal(number)) for number in range(1, 16)],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "streams": [[s.name, s.mode, s.encoding, s.errors, s.write_through] for s in (sys.stdout, sys.stderr)],
    "stdin": [sys.stdin.name, sys.stdin.mode, sys.stdin.read()],
    "warnings": [str(entry) for entry in warnings.filters],
    "environ": type(os.environ).__name__,
    "umask": os.umask(0),
    "numpy": numpy.geterr(),
}
print(json.dumps(seen))
