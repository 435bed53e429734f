"""What ranks need of their node: ports, room under its limits, and memory."""

import os
import resource
import socket

from rankrun._base.errors import UsageError, too_many_processes

_DESCRIPTORS_A_RANK = 4  # two outputs and both ends of a control socket
_DESCRIPTORS_SPARE = 24


def reserve_port(address: str, port: int) -> socket.socket:
    """Binds a port without listening: nobody else is given it, and torch's store can still bind it."""
    dual = not address and socket.has_dualstack_ipv6()
    sock = socket.socket(socket.AF_INET6 if dual or ":" in address else socket.AF_INET)
    try:
        if dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        # Set before the bind, the option could let two jobs draw the same free port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
        sock.bind((address, port))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    except OSError as error:
        sock.close()
        cure = "Choose another with --master-port." if port else "Check the node's network."
        raise UsageError(f"cannot reserve port {port} ({error.strerror}). {cure}") from None
    return sock


def descriptor_limit() -> int:
    """The most open files that an agent can allow itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(soft, 10240) if hard == resource.RLIM_INFINITY else hard


def check_limits(ranks: int, limit: int) -> None:
    needed = ranks * _DESCRIPTORS_A_RANK + _DESCRIPTORS_SPARE
    if needed > limit:
        raise UsageError(
            f"{ranks} ranks need {needed} file descriptors, and the hard limit is {limit}. "
            "Run fewer ranks, or raise the open file limit (ulimit -n)."
        )
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if processes != resource.RLIM_INFINITY and ranks > processes and os.geteuid() != 0:
        raise UsageError(too_many_processes(f"{ranks} ranks, with a limit of {processes}"))


def out_of_memory_kills() -> int:
    """How often the kernel has killed for memory in this control group, or failing that on this node."""
    files = []
    for line in _lines("/proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            files.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
        elif not controllers:
            files.append(f"/sys/fs/cgroup{path}/memory.events")
    for file in (*files, "/proc/vmstat"):
        for line in _lines(file):
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _lines(file: str) -> list[str]:
    try:
        with open(file, "rb") as opened:
            return os.fsdecode(opened.read()).splitlines()
    except OSError:
        return []
