"""Reads /proc. A process that has ended, or a system without it, gives nothing."""

import os


def read(path: str) -> bytes:
    """Of a path below /proc. Agents do this for every rank at every tick, so it makes no file object."""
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
    """Those of /proc/PID/stat, numbered as in proc(5)."""
    head, _, rest = read(f"{pid}/stat").rpartition(b")")  # the name may hold spaces and brackets
    number, _, name = head.partition(b" (")
    return [b"", number, name, *rest.split()] if head else []


def threads(pid: int | str) -> list[int]:
    return _numbers(f"/proc/{pid}/task")


def processes() -> list[int]:
    return _numbers("/proc")


def libraries(pid: int | str, prefix: str = "") -> list[str]:
    """The paths of the shared libraries that it has loaded, and whose file name starts with `prefix`."""
    lines = [line for line in read(f"{pid}/maps").splitlines() if b".so" in line and b"/" in line]
    paths = {os.fsdecode(line[line.index(b"/") :]) for line in lines}
    return sorted(path for path in paths if os.path.basename(path).startswith(prefix))


def _numbers(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []
