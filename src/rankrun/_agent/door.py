"""Lets the Pythons below a --no-python command find their agent. _rank/wrapped has their side.

They get a variable with an address, and not a descriptor, which `conda run` and its like would close.
"""

import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence

from rankrun._agent.children import find_program
from rankrun._base import install, kernel
from rankrun._environ.job_variables import FROZEN
from rankrun._wire.loop import Loop

_VARIABLE = "RANKRUN_AGENT"
_SITE = os.path.join(install.PACKAGE, "_rank", "wrapped", "site")
# How a shell or make uses PYTHONPATH as one folder, gives it a default, and asks whether it is set.
_DEPENDS = rb"""\$\{?PYTHONPATH\}?"?/|\{PYTHONPATH:?[-=?+][^}]|-[znv] +"?\$?\{?PYTHONPATH|PYTHONPATH *\?="""
_SCRIPTS = rb"(?:\$\w+)?/?([\w.][\w./-]*\.(?:sh|bash|env))\b"  # those that a script may call or source
_MOST_WORDS, _MOST_SCRIPTS, _LONGEST_SCRIPT = 3, 20, 64 << 10


class Door:
    def __init__(self, loop: Loop, admit: Callable[[socket.socket], object]) -> None:
        self._loop, self._admit = loop, admit
        self._address = f"rankrun-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._accept)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns what to add to a rank's own. A command that is not told its rank is itself a launcher."""
        if not {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"} <= env.keys():
            return {}
        path = env.get("PYTHONPATH")
        was_empty = not path or path == env.get(FROZEN)
        words = self._address, env["RANK"], env["WORLD_SIZE"], str(int(was_empty)), env["TORCHELASTIC_RUN_ID"]
        return {"PYTHONPATH": f"{_SITE}:{path}" if path else _SITE, _VARIABLE: " ".join(words)}

    def close(self) -> None:
        self._loop.close_fd(self._listener.detach())

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        self._admit(connection)


def is_wanted(words: Sequence[str], env: Mapping[str, str], folder: str) -> bool:
    """False if the user has said no, or if a longer PYTHONPATH would change what this command does."""
    if not kernel.LINUX or env.get(_VARIABLE) == "" or ":" in _SITE:
        return False
    texts, seen = list(map(os.fsencode, words)), set[str]()
    first = words[:_MOST_WORDS]
    found = (find_program(word, os.get_exec_path(env)) for word in first if os.sep not in word)
    files = [
        os.path.join(folder, word)
        for word in (*first, *filter(None, found), *["Makefile"] * ("make" in first))
    ]
    while files and len(seen) < _MOST_SCRIPTS:
        if (file := os.path.normpath(files.pop(0))) not in seen and (text := _start_of(file)):
            seen.add(file)
            texts.append(text)
            # The start of a path is often a variable, which mostly stands for one of these folders.
            names = () if b"\0" in text else map(os.fsdecode, re.findall(_SCRIPTS, text))
            files += [
                os.path.join(it, name) for name in names for it in (folder, os.path.dirname(file), os.sep)
            ]
    return not any(b"PYTHONPATH" in text and re.search(_DEPENDS, text) for text in texts)


def _start_of(file: str) -> bytes:
    try:
        if os.path.isfile(file):
            with open(file, "rb") as script:
                return script.read(_LONGEST_SCRIPT)
    except OSError:
        pass  # it can be run but not read, so it is no script
    return b""
