"""Stands in for a template: forks once for each request on its input, and answers with how the fork ended."""

import json
import os
import signal
import sys
import traceback

from rankrun._warm import sandbox

PRELUDE = """
import asyncio, ctypes, faulthandler, fcntl, mmap, os, resource, select, signal, socket, sqlite3, subprocess
import sys, termios, threading, time
import h5py, numpy, psutil
libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = ctypes.c_void_p
"""


def scout(names, report, folder, before, code, sandboxed):
    signal.alarm(100)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(report, 1)
    os.dup2(report, 2)
    names["report"] = report
    exec(before, names)
    if sandboxed:
        sandbox.enter([1, 2, report])
    exec(code, names)


def main():
    names = {"sandbox": sandbox}
    exec(PRELUDE if sys.argv[1] == "loaded" else "", names)
    for line in sys.stdin:
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                scout(names, writer, **json.loads(line))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        os.close(writer)
        with open(reader) as stream:
            output = stream.read()
        print(json.dumps([os.waitpid(pid, 0)[1], output]))


main()
