"""Writes the two commands that run in a pod before it has anything of rankrun's, and packs what they start.

The container's command waits for a program to appear, and becomes it. A door is what `kubectl exec` runs. It
reads a greeting, writes that program if that comes with it, and passes its streams to the keeper.
"""

import functools
import json
import pkgutil

from rankrun._transport.kubernetes.line import Word

FOLDER = "/var/lib/rankrun"  # a volume of the pod's own, since its image may be read-only
PROGRAM = f"{FOLDER}/keeper.zip"

_PACKED = [f"_wire/{name}.py" for name in ("loop", "codec", "secret", "tls")]
_PACKED += [f"_transport/kubernetes/{name}.py" for name in ("line", "keeper", "gate")]
_MAIN = f"""\
import sys
if sys.argv[1:]:
    from rankrun._transport.kubernetes.gate import open_gate, reach
    (open_gate if sys.argv[1] == "gate" else reach)({FOLDER!r}, *sys.argv[2:])
from rankrun._transport.kubernetes.keeper import main
main({FOLDER!r})
"""
_FIND_PYTHON = 'exec "$(command -v python3 || command -v python || echo python3)" "$@"'
_WAIT = f"""\
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
if sys.version_info < (3, 10): sys.exit("rankrun needs Python 3.10 or later, and this is " + sys.version)
for _ in range(6000):
    if os.path.exists({PROGRAM!r}): os.execv(sys.executable, [sys.executable, "-ISB", {PROGRAM!r}])
    time.sleep(0.02)
"""
_DOOR = f"""\
import _socket, os, sys, time
def read(size, data=b""):
    while len(data) < size: data += os.read(0, size - len(data)) or sys.exit()
    return data
greeting, program = [read(int(size)) for size in sys.argv[1:]]
if program and not os.path.exists({PROGRAM!r}):
    draft = {PROGRAM!r} + str(os.getpid())
    with open(draft, "wb") as file: file.write(program)
    os.rename(draft, {PROGRAM!r})
door = _socket.socket(_socket.AF_UNIX)
for _ in range(1000):
    if not door.connect_ex({FOLDER + "/door"!r}): break
    time.sleep(0.01)
door.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"\\0" * 4 + (1).to_bytes(4, sys.byteorder))])
door.sendall(greeting)
door.recv(1)
"""


def first_command(python: str | None) -> list[str]:
    return [*interpreter(python), "-ESc", _WAIT]


def door(python: str | None, greeting: Word, *, first: bool) -> tuple[list[str], bytes]:
    """Returns a door's words, and what it reads before the line begins."""
    parts = [json.dumps(greeting).encode() + b"\n", program() if first else b""]
    return [*interpreter(python), "-ISc", _DOOR, *(str(len(part)) for part in parts)], b"".join(parts)


def interpreter(python: str | None) -> list[str]:
    return [python] if python else ["sh", "-c", _FIND_PYTHON, "sh"]


def sources() -> dict[str, bytes]:
    return {f"rankrun/{name}": pkgutil.get_data("rankrun", name) or b"" for name in _PACKED}


@functools.cache
def program() -> bytes:
    import io
    import zipfile

    files = sources() | {"__main__.py": _MAIN.encode()}
    files |= {f"{name.rpartition('/')[0]}/__init__.py": b"" for name in [*sources(), "rankrun/"]}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, source in (files | {"rankrun/_transport/__init__.py": b""}).items():
            archive.writestr(name, source)
    return packed.getvalue()
