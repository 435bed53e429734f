"""Reads /proc. For a process that has ended, or on a system without /proc, each answer is empty."""

import os


def read(path: str) -> bytes:
    """Reads a path below /proc. It makes no file object, since agents call it for each rank at each tick."""
    data = b""
    try:
        fd = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            while more := os.read(fd, 16 << 10):
                data += more
        finally:
            os.close(fd)
    except OSError:
        return b""
    return data


def stat_fields(pid: int | str) -> list[bytes]:
    """Returns the fields of /proc/PID/stat, numbered as in proc(5)."""
    head, _, rest = read(f"{pid}/stat").rpartition(b")")  # the name may hold spaces and brackets
    number, _, name = head.partition(b" (")
    return [b"", number, name, *rest.split()] if head else []


def threads(pid: int | str) -> list[int]:
    return _numbers(f"/proc/{pid}/task")


def processes() -> list[int]:
    return _numbers("/proc")


def libraries(pid: int | str, prefix: str = "") -> list[str]:
    """Lists the paths of the process's shared libraries whose file name starts with `prefix`."""
    names = {line.partition(b"/")[2] for line in read(f"{pid}/maps").splitlines()}
    paths = (os.fsdecode(b"/" + name) for name in names if b".so" in name)
    return sorted(path for path in paths if os.path.basename(path).startswith(prefix))


def _numbers(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []
