"""Whether this machine can run the cluster."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from cluster.config import SYSTEM_PATH

_PROGRAMS = "ip ssh ssh-keygen sshd munged slurmctld slurmd srun mpirun.openmpi mpirun.mpich".split()  # noqa: SIM905
_PROBE = """
import kernel, os
kernel.pidfd_open(os.getpid())
kernel.unshare()
kernel.mount("sysfs", "/sys")
os.execvp("ip", "ip link add probe type veth peer name other".split())
"""


@functools.cache
def missing() -> str | None:
    """Why the cluster cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if absent := [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
        return f"the test cluster needs {', '.join(absent)}: install tests/cluster/packages.txt with apt-get"
    probe = subprocess.run(
        [sys.executable, "-BESc", _PROBE],
        cwd=Path(__file__).parent,
        env={"PATH": SYSTEM_PATH},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        return f"the test cluster needs namespaces and veth devices, which are refused here: {reason}"
    return None
