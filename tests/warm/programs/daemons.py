"""Ends while daemon threads compute, read, write and wait."""

# ruff: noqa: SIM115

import asyncio
import os
import socket
import threading
import time

import torch


def products():
    while True:
        yield torch.ones(300, 300) @ torch.ones(300, 300)


def compute():
    for _ in products():
        pass


def write():
    file = open(os.devnull, "w")
    while True:
        file.write("x")
        time.sleep(0.001)


class Listener:
    def __init__(self):
        self.pipe = open(os.pipe()[0])

    def listen(self):
        self.pipe.readline()

    def __del__(self):
        self.pipe.close()


sockets = socket.socketpair()
for work in (
    compute,
    write,
    Listener().listen,
    lambda: open(os.pipe()[0]).readline(),
    lambda: sockets[0].makefile("rw").readline(),
    lambda: asyncio.run(asyncio.sleep(100)),
):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
print("end")
