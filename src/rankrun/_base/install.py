"""Locates this copy of rankrun, so that the processes that it starts load the same one."""

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
HOME = os.path.dirname(PACKAGE)  # the entry of sys.path that has it
BOOT_FILE = os.path.join(PACKAGE, "_boot.py")
COPY_MARK = "last-used"  # a file beside a copy that a driver has sent to this node


def is_copy() -> bool:
    """Says whether this rankrun came from a driver, so that no Python here finds it unless HOME is named."""
    return os.path.exists(os.path.join(HOME, COPY_MARK))


def importable(env: dict[str, str]) -> dict[str, str]:
    """Returns the variables with which a Python imports this rankrun and its cloudpickle."""
    if not is_copy():
        return env
    others = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return env | {"PYTHONPATH": os.pathsep.join([HOME, *(it for it in others if it != HOME)])}
