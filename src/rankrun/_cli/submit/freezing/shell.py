"""Gives a shell the submitted version of its script, or of the --envfile, under the real name.

Scripts find their project by $0 or BASH_SOURCE, and would otherwise work inside the snapshot.
"""

import codecs
import os
import re
import shlex

from rankrun._cli.submit.freezing.snapshot import FrozenFiles
from rankrun._model.program import Program

_SHELLS = ("sh", "bash", "dash")


def frozen_command(program: Program, frozen: FrozenFiles) -> Program:
    """Rewrites a --no-python command that runs a frozen script. Any other program stays as it is."""
    words = [program.target, *program.args]
    if program.kind != "command":
        return program
    if "/" in words[0] and (key := frozen.key_of(words[0])):
        first = frozen.content(key).partition(b"\n")[0]
        words[:0] = os.fsdecode(first[2:]).split() if first.startswith(b"#!") else []
    at = next((index for index, word in enumerate(words) if index and frozen.key_of(word)), 0)
    shells = [index for index, word in enumerate(words[:at]) if os.path.basename(word) in _SHELLS]
    # Up to the script there may be only options, such as `-euo pipefail`, and no -c.
    if shells and re.fullmatch(
        r"( (--[\w-]+|[-+][abd-z]*o \w+|[-+][abd-z]+))*", " ".join(["", *words[shells[-1] + 1 : at]])
    ):
        words[at:at] = ["-c", f". {shlex.quote(frozen_script(words[at], frozen))}"]
    return program._replace(target=words[0], args=words[1:])


def frozen_script(path: str, frozen: FrozenFiles) -> str:
    """Gives the file to source in place of this one. BASH_SOURCE cannot be set, so it gets another name."""
    if not (key := frozen.key_of(path)):
        return path
    text, count = re.subn(rb"\bBASH_SOURCE\b", b"_rankrun_source", frozen.content(key))
    if count:
        text = os.fsencode(f"_rankrun_source={shlex.quote(path)}; ") + text.removeprefix(codecs.BOM_UTF8)
    copy = os.path.join(frozen.folder, "sourced" + key)
    if not os.path.exists(copy):  # another task of the array may be reading it
        frozen.keep(copy, text)
    return copy
