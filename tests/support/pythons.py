"""Finds the other Pythons of this machine, for tests of what must hold in each."""

import os
from pathlib import Path


def other_pythons(*minors, major=3):
    """Gives one of each of these versions, as far as pyenv or the system has them."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = []
    for name in (f"python{major}.{minor}" for minor in minors):
        found += [*pyenv.glob(f"versions/*/bin/{name}"), *Path("/usr/bin").glob(name)][-1:]
    return list(map(str, found))
