"""Leaves writers for the exit to finish, each held in another way."""

# ruff: noqa: SIM115

import ctypes
import os
import signal
import threading
import time

import torch


class Trainer:
    def __init__(self, target):
        self.writer = torch._C.PyTorchFileWriter(target)
        self.writer.write_record("record", "kept", 4)

    def on_signal(self, *_):
        pass


class Diary:
    def __del__(self, create=os.open, write=os.write, flags=os.O_CREAT | os.O_WRONLY):
        write(create("opened_late", flags, 0o644), b"kept")  # Python may have cleared the builtins by now


def in_a_cycle():
    trainer = Trainer("cycle.zip")
    trainer.hooks = [trainer.on_signal]


def in_a_handler():
    signal.signal(signal.SIGUSR2, Trainer("handler.zip").on_signal)


def in_a_class():
    Trainer.latest = Trainer("class.zip")


def in_a_library():
    torch.nn.functional.stowaway = Trainer("library.zip")


def over_a_python_file():
    global wrapping
    wrapping = Trainer(open("wrapped.zip", "wb"))


def in_h5py():
    import h5py

    cycle = [h5py.File("table.h5", "w")]
    cycle.append(cycle)
    cycle[0]["record"] = list(b"kept")


def opened_late():
    global diary
    diary = Diary()


def in_native_code():
    ctypes.CDLL(os.environ["SAVER"]).use()


def in_native_code_without_a_file():
    ctypes.CDLL(os.environ["SAVER"]).use_without_a_file()


def beside_a_daemon():
    global unseen
    unseen = Trainer("daemon.zip")
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()


def in_a_file_store():
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)


def main():
    for leave in (in_a_cycle, in_a_handler, in_a_class, in_a_library, over_a_python_file, in_h5py):
        leave()
    opened_late()
    in_native_code()


if __name__ == "__main__":
    main()
