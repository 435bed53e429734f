"""Reads the tables of the import hooks that setuptools and hatch write for an editable install.

A hook answers only for a name that it is asked about, and has no public way to list its names.
"""

import sys

APPLIES_TO = "setuptools 84, editables 0.6"


def hooked_packages() -> dict[str, str]:
    """Gives each package's folder or file, by the package's name."""
    packages: dict[str, str] = {}
    for hook in sys.meta_path:
        module = getattr(hook, "__module__", "")
        if module.startswith("__editable__"):
            packages |= getattr(sys.modules.get(module), "MAPPING", {})
        elif module.startswith("editables."):
            packages |= getattr(hook, "_redirections", {})
    return packages
