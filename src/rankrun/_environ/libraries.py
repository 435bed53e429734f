"""The shared libraries that a process has loaded."""

import os


def loaded_libraries(pid: int | str, prefix: str) -> list[str]:
    """The paths of those whose file name starts with `prefix`; none where /proc does not tell."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as file:
            paths = {os.fsdecode(line.split(maxsplit=5)[-1].rstrip()) for line in file}
    except OSError:
        return []
    return sorted(path for path in paths if os.path.basename(path).startswith(prefix))
