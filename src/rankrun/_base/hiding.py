"""Takes secrets and the values of variables out of command lines, which ps shows and reports keep."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

_ASSIGNMENT = r"(?s)(?<![\w.-])([A-Z_][A-Z0-9_]*)=.+"
# Only its name tells that an option is a secret. Better to lose a harmless `--sort-key` than to keep one.
_SECRET = r"(?:token|secret|password|passwd|passphrase|credentials?|auth|key)"
_SECRET_VALUE = rf"(?i)((?<![^\0\s])-[\w.-]*{_SECRET}[\0 ](?!-)|{_SECRET}=)(?!\$\w+(?:\0|$))[^\0]+"
_LOGIN = r"(?<=://)[^/\s\0]+@"  # in a URL
_TELLING = 12  # characters. A shorter value is in a command line by chance


def without_env_values(words: Sequence[str]) -> list[str]:
    """Cuts each `--env NAME=VALUE` down to `--env NAME`."""
    shown = list(words)
    for index, word in enumerate(words):
        if word.startswith("--env="):
            shown[index] = "=".join(word.split("=")[:2])
        elif index and words[index - 1] == "--env":
            shown[index] = word.partition("=")[0]
    return shown


def command_line(words: Iterable[str], variables: Mapping[str, str], program: str) -> str:
    """Spells a command for the record, with no secret, and no value that --env, `env` or a shell assigns.

    Where a shell has put a variable's value in, its name is put back. Paths are left, and so is the
    `program`, after which Slurm names a job.
    """
    shown = [
        re.sub(_ASSIGNMENT, r"\1=...", word) if "=" in word else word for word in without_env_values([*words])
    ]
    line = "\0".join(shown)
    for name, value in sorted(variables.items(), key=lambda pair: -len(pair[1])):
        if len(value) >= _TELLING and not os.path.isabs(value) and value not in program:
            line = line.replace(value, f"${name}")
    line = re.sub(_LOGIN, "...@", re.sub(_SECRET_VALUE, r"\1...", line))
    return shlex.join(line.split("\0"))
