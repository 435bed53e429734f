"""Reading faulthandler's dumps, and writing stacks as Python writes tracebacks."""

import linecache
import os
import re
from collections.abc import Iterable

from rankrun._base import install
from rankrun._model.frame import STARTERS, Frame

_PACKAGE = install.PACKAGE + os.sep
# Paths come from other nodes too, so a folder is known by its name, and not by this process's sys.path.
_INSTALLED = re.compile(r".*(?:^|/)(?:site|dist)-packages/", re.DOTALL)
_STANDARD = re.compile(r"/lib(?:64)?/python3(?:\.\d+t?|\d+t?\.zip)/")
_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_DUMP = re.compile(
    rb"(?:Current thread|Thread|Stack) .*\(most recent call first\):\n"
    rb"(?:  (?:File |<|\.\.\.|Garbage).*\n)*\n?"
)
_FATAL = "Fatal Python error"


def is_ours(file: str) -> bool:
    """Tells whether the file is rankrun's, also in a node's install at another path."""
    return file.startswith(_PACKAGE) or installed_part(file).startswith("rankrun/_")


def is_library(file: str) -> bool:
    """Tells whether the file is of an installed package, of the standard library or of rankrun."""
    return bool(installed_part(file) or _STANDARD.search(file)) or file.startswith(("<frozen", _PACKAGE))


def programs_part(frames: list[Frame]) -> list[Frame]:
    """Leaves out rankrun's frames, and those of whatever started the rank's program."""
    starts = [index for index, one in enumerate(frames) if one.function in STARTERS and is_ours(one.file)]
    return [one for one in frames[max(starts, default=0) :] if not is_ours(one.file)]


def standard_part(file: str) -> str:
    """Gives the path within the standard library, or "" for a file that is not of it."""
    folder = None if installed_part(file) else _STANDARD.search(file)
    return file[folder.end() :] if folder else ""


def installed_part(file: str) -> str:
    """Gives the path below site-packages or dist-packages, or "" for a file that is in neither."""
    folder = _INSTALLED.match(file)
    return file[folder.end() :] if folder else ""


def frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, linecache.getline(file, line).strip())


def format_frames(frames: Iterable[Frame]) -> str:
    return "".join(
        f'  File "{file}", line {line}, in {function}\n' + (f"    {source}\n" if source else "")
        for file, line, function, source in frames
    )


def main_thread(dump: str) -> list[Frame]:
    """Picks the main thread from a dump of all threads, of which the oldest comes last."""
    return _frames(_THREAD.split(dump)[-1])


def without_dumps(stderr: bytes) -> bytes:
    return _DUMP.sub(b"", stderr)


def crashed_thread(stderr: str) -> list[Frame]:
    """The thread that met a fatal signal, or the main one if that ran none of the program's code."""
    _, fatal, dump = stderr.rpartition(_FATAL)
    if not fatal:
        return []
    parts = _THREAD.split(dump)
    threads = dict(zip(parts[1::2], parts[2::2], strict=True))
    return _frames(threads.get("Current thread", "")) or _frames(parts[-1])


def before_crash(stderr: str) -> str:
    """What was printed ahead of the dump, such as a C++ exception's words."""
    return stderr.rpartition(_FATAL)[0] if _FATAL in stderr else stderr


def _frames(text: str) -> list[Frame]:
    found = [(_unescape(file), int(line), _unescape(name)) for file, line, name in _FRAME.findall(text)]
    return programs_part([frame(*place) for place in reversed(found)])


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(min(int(match[match.lastindex or 0], 16), 0x10FFFF)), text)
