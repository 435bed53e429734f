"""Reads stacks from outside: with py-spy, where that optional extra is installed, or out of memory."""

import json
import os
import signal
import sys
from collections.abc import Callable
from itertools import takewhile

from rankrun._agent import tree
from rankrun._agent.children import find_program
from rankrun._agent.shims import python_memory
from rankrun._model.frame import Frame
from rankrun._model.stacks import programs_part
from rankrun._wire.loop import Loop

_MOST_NATIVE = 12


class Spy:
    """Runs a reader, and gives what it has printed when it ends or its time is up."""

    def __init__(self, loop: Loop, argv: list[str], limit: float, done: Callable[[bytes], object]) -> None:
        self._loop, self._done = loop, done
        self._text = b""
        self._fd, child_end = os.pipe()
        nothing = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 2)]
        try:
            streams = [(os.POSIX_SPAWN_DUP2, child_end, 1), *nothing]
            self._pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=streams)
        except OSError:
            os.close(self._fd)
            raise
        finally:
            os.close(child_end)
        self._timer = loop.later(limit, self._give_up)
        loop.on_readable(self._fd, self._read)

    def cancel(self) -> None:
        self._timer.cancel()
        self._loop.close_fd(self._fd)

    def _give_up(self) -> None:
        tree.send(self._pid, signal.SIGKILL)  # its pipe is still open, so the pid is still its own
        self._finish()  # without waiting, since it may be stuck in the kernel

    def _read(self) -> None:
        if data := os.read(self._fd, 1 << 16):
            self._text += data
        else:
            self._finish()

    def _finish(self) -> None:
        self.cancel()
        self._done(self._text)


def start(
    loop: Loop, pid: int, native: bool, limit: float, done: Callable[[list[Frame]], object]
) -> Spy | None:
    """Runs py-spy, or returns None without it. It pauses the rank only for native frames."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    program = find_program("py-spy", filter(os.path.isabs, folders))
    options = ["dump", "--json", "--pid", str(pid), "--native" if native else "--nonblocking"]
    if not program:
        return None
    return _run(loop, [program, *options], limit, lambda text: done(_main_thread(text, pid)))


def read_memory(
    loop: Loop, pids: list[int], limit: float, done: Callable[[dict[int, list[Frame]]], object]
) -> Spy | None:
    """Finds the main thread's stack of each of these that is a Python. They notice nothing of it."""

    def parse(text: bytes) -> None:
        found = map(json.loads, text.split(b"\n")[:-1])
        done({pid: programs_part([Frame._make([*one, ""]) for one in stack]) for pid, stack in found})

    argv = [sys.executable, "-I", "-S", python_memory.__file__, *map(str, pids)]
    return _run(loop, argv, limit, parse) if pids else None


def _run(loop: Loop, argv: list[str], limit: float, done: Callable[[bytes], object]) -> Spy | None:
    try:
        return Spy(loop, argv, limit, done)
    except OSError:
        return None


def _main_thread(text: bytes, pid: int) -> list[Frame]:
    """Returns its Python frames, then the native ones below the innermost, which have no line."""
    try:
        threads = json.loads(text)
        main = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
        frames = [Frame(one["filename"], one["line"], one["name"], "") for one in main["frames"]]
    except (ValueError, LookupError, TypeError):
        return []
    below = takewhile(lambda frame: not _is_python(frame), frames)
    native = [frame for frame in below if not frame.function.startswith("0x")][:_MOST_NATIVE]
    return programs_part([frame for frame in frames[::-1] if _is_python(frame)]) + [
        Frame(os.path.basename(one.file), 0, one.function.partition("<")[0], "") for one in native[::-1]
    ]


def _is_python(frame: Frame) -> bool:
    return frame.file.endswith((".py", ">"))
