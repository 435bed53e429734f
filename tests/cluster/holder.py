"""A script that becomes process 1 of new namespaces, prints its outer pid and keeps them alive.

    holder.py switch STATE OWNER        the network between the nodes; ends when OWNER does, unless that is 0
    holder.py node STATE SWITCH NAME    one machine

The nodes' PID namespaces lie inside the switch's, so the kernel ends every process when the switch ends.
The cluster's files are in a tmpfs that only these namespaces have, and go with them.
"""

import os
import select
import signal
import socket
import sys

import kernel


def become_init() -> str:
    kernel.unshare()
    if os.fork():
        os._exit(0)
    os.setsid()
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans.
    return os.readlink("/proc/self")  # This is still the outer /proc.


def announce(pid: str) -> None:
    print(pid, flush=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)


def switch(state: str, owner: str) -> None:
    lifeline = [kernel.pidfd_open(int(owner))] if int(owner) else []
    pid = become_init()
    kernel.mount("tmpfs", "/run")
    os.chmod("/run", 0o755)
    os.mkdir(state)
    announce(pid)
    select.select(lifeline, [], [])


def node(state: str, switch_pid: str, name: str) -> None:
    kernel.join(int(switch_pid))
    if os.fork():  # A PID namespace can be made only from inside its parent.
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    pid = become_init()
    socket.sethostname(name)
    kernel.mount("proc", "/proc")
    kernel.mount("sysfs", "/sys")
    kernel.mount("tmpfs", "/dev/shm")
    # With a /run of its own, every daemon keeps its usual socket and pid file.
    shared = os.open(state, os.O_PATH)
    kernel.mount("tmpfs", "/run")
    os.chmod("/run", 0o755)
    os.mkdir(state)
    kernel.bind(f"/proc/self/fd/{shared}", state)
    for folder in (f"{state}/etc", f"{state}/{name}/etc"):
        for entry in os.listdir(folder):
            if os.path.exists(f"/etc/{entry}"):
                kernel.bind(f"{folder}/{entry}", f"/etc/{entry}")
    announce(pid)
    select.select([], [], [])


if __name__ == "__main__":
    {"switch": switch, "node": node}[sys.argv[1]](*sys.argv[2:])
