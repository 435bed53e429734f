"""Reads a rank's stack from outside with py-spy, where that optional extra is installed."""

import json
import os
import signal
import sys
from collections.abc import Callable
from itertools import takewhile

from rankrun._agent import tree
from rankrun._agent.children import find_program
from rankrun._model.frame import Frame
from rankrun._model.stacks import is_ours
from rankrun._wire.loop import Loop

_MOST_NATIVE = 12


class Spy:
    def __init__(
        self, loop: Loop, argv: list[str], pid: int, limit: float, done: Callable[[list[Frame]], object]
    ) -> None:
        self._loop, self._target, self._done = loop, pid, done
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

    def _read(self) -> None:
        if data := os.read(self._fd, 1 << 16):
            self._text += data
        else:
            self.cancel()
            self._done(_main_thread(self._text, self._target))


def start(
    loop: Loop, pid: int, native: bool, limit: float, done: Callable[[list[Frame]], object]
) -> Spy | None:
    """Runs py-spy, or returns None without it. It pauses the rank only for native frames."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    program = find_program("py-spy", filter(os.path.isabs, folders))
    options = ["dump", "--json", "--pid", str(pid), "--native" if native else "--nonblocking"]
    try:
        return Spy(loop, [program, *options], pid, limit, done) if program else None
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
    python = [frame for frame in frames if _is_python(frame) and not is_ours(frame.file)]
    return python[::-1] + [
        Frame(os.path.basename(one.file), 0, one.function.partition("<")[0], "") for one in native[::-1]
    ]


def _is_python(frame: Frame) -> bool:
    return frame.file.endswith((".py", ">"))
