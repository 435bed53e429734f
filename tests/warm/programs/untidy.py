"""Leaves all that it can to the interpreter's exit, in the folder that it is given."""

# ruff: noqa: SIM115

import atexit
import concurrent.futures
import csv
import ctypes
import gzip
import io
import logging.handlers
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import weakref
import zipfile
from pathlib import Path

import torch

os.chdir(sys.argv[1])


def write(name, delay=0):
    time.sleep(delay)
    Path(name).write_text("kept")


class Saver:
    def __init__(self, name):
        self.file = open(name, "w")

    def __del__(self):
        self.file.write("kept")


def generate(file):
    try:
        yield
    finally:
        file.write("kept")


def spin():
    while True:
        time.sleep(0.001)


text = open("text", "w")
text.write("kept")
table = csv.writer(open("table", "w"), lineterminator="")
table.writerow(["kept"])
packed = gzip.open("packed.gz", "wt")
packed.write("kept")
archive = zipfile.ZipFile("archive.zip", "w")
archive.writestr("member", "kept")
saver = Saver("saver")
generator = generate(open("generator", "w"))
next(generator)
torch.stowaway = open("in_library", "w")
torch.stowaway.write("kept")
scratch = tempfile.NamedTemporaryFile(dir="."), tempfile.TemporaryDirectory(dir=".")

atexit.register(write, "atexit")
atexit.register(lambda: print("atexit comes after threads:", os.path.exists("thread")))
weakref.finalize(saver, write, "finalize")
handler = logging.handlers.MemoryHandler(100, target=logging.FileHandler("log"))
handler.target.terminator = ""
logging.getLogger("untidy").addHandler(handler)
logging.getLogger("untidy").warning("kept")

multiprocessing.get_context("fork").Process(target=write, args=("process", 0.1)).start()
threading.Thread(target=write, args=("thread", 0.1)).start()
threading.Thread(target=spin, daemon=True).start()
concurrent.futures.ThreadPoolExecutor().submit(write, "future", 0.1)

libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"stdio", b"w")))
libc.strdup.restype = ctypes.c_void_p
getattr(libc, "__cxa_atexit")(libc.puts, ctypes.c_void_p(libc.strdup(b"native exit handler")), None)

sys.stdout = io.TextIOWrapper(open(os.dup(1), "wb"))
print("buffered output")
sys.exit(int(sys.argv[2]))
