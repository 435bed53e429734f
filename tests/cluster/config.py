"""The cluster's addresses and configuration files. Host 0 is the login node."""

import os
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

STATE = "/run/cluster"
HOME = f"{STATE}/home"
MAX_NODES = 240
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Left to itself mpi4py may load the other MPI, and every rank then believes that it is alone.
MPI4PY_ON_MPICH = {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": f"{STATE}/mpich"}
MPI4PY_ON_OPENMPI = {"MPI4PY_MPIABI": "openmpi"}

_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def address(index: int) -> str:
    return f"10.91.0.{10 + index}"


def hardware_address(index: int) -> str:
    return f"02:91:00:00:00:{index:02x}"


def environment() -> dict[str, str]:
    """What a command starts with. The caller's other variables would hide what a transport fails to send."""
    path = os.environ.get("PATH", SYSTEM_PATH)
    return {"PATH": path, "HOME": HOME, "USER": "root", "LOGNAME": "root", "LANG": "C.UTF-8", **_AS_ROOT}


def hosts_file(hosts: Sequence[str], overrides: dict[str, str] | None = None) -> str:
    addresses = {name: address(index) for index, name in enumerate(hosts)} | (overrides or {})
    return "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in addresses.items())


def network_script(index: int, host_count: int) -> str:
    # Fixed neighbours keep a cut silent: failing ARP would answer "no route to host" within seconds.
    neighbours = "\n".join(
        f"neigh add {address(other)} lladdr {hardware_address(other)} dev eth0 nud permanent"
        for other in range(host_count)
        if other != index
    )
    return f"""set -e
ip -batch - <<END
link set lo up
address add {address(index)}/24 dev eth0
link set eth0 up
{neighbours}
END
"""


def boot_script(index: int, gpus: int) -> str:
    devices = "\n".join(f"mknod /run/gpus/nvidia{gpu} c 1 3" for gpu in range(gpus))
    return f"""set -e
mkdir /run/sshd /run/munge /run/slurmd /run/gpus
{devices}
munged --force --key-file={STATE}/munge.key --seed-file=/run/munge/seed --log-file=/run/munge/log
/usr/sbin/sshd -E /run/sshd.log
{"slurmd" if index else "slurmctld"}
"""


def write(state: Path, hosts: Sequence[str], cpus: int, gpus: int) -> None:
    """Fill the folder that the nodes see as STATE. Each `etc` in it is mounted over the machine's own."""
    users = Path("/etc/passwd").read_text().splitlines()
    users = [f"root:x:0:0:root:{HOME}:/bin/bash", *(line for line in users if not line.startswith("root:"))]
    files = {
        "etc/passwd": "\n".join(users) + "\n",
        "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
        "etc/ssh/sshd_config": _SSHD,
        # Debian's first choice of key exchange costs a tenth of a second of processor time a login.
        "etc/ssh/ssh_config": "KexAlgorithms curve25519-sha256\n",
        "etc/slurm/slurm.conf": _slurm_conf(len(hosts) - 1, cpus, gpus),
        "etc/slurm/gres.conf": "".join(f"Name=gpu File=/run/gpus/nvidia{gpu}\n" for gpu in range(gpus)),
        # Left to detect the version, slurmd exits because nothing is mounted on /sys/fs/cgroup.
        "etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
        # Open MPI names its folders by host and pid, which clusters that share /tmp have in common.
        "home/.openmpi/mca-params.conf": "orte_tmpdir_base = /dev/shm\n",
        "munge.key": os.urandom(32).hex(),
    }
    for name in hosts:
        files[f"{name}/etc/hostname"] = name + "\n"
        files[f"{name}/etc/hosts"] = hosts_file(hosts)
    for name, text in files.items():
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_text(text)
    (state / "munge.key").chmod(0o600)
    for folder in ("home/.ssh", "slurm", "mpich"):
        (state / folder).mkdir()
    libraries = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
    (state / "mpich/libmpi.so.12").symlink_to(libraries / "libmpich.so.12")
    (state / "home/.ssh/known_hosts").write_text("* " + _new_key(state / "etc/ssh/host_key"))
    (state / "home/.ssh/authorized_keys").write_text(_new_key(state / "home/.ssh/id_ed25519"))


def _new_key(path: Path) -> str:
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True, timeout=30)
    return path.with_suffix(".pub").read_text()


_SSHD = f"""\
HostKey /etc/ssh/host_key
PidFile /run/sshd.pid
Banner {STATE}/banner
UsePAM no
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
PrintMotd no
MaxStartups 256
SetEnv {" ".join(f"{name}={value}" for name, value in _AS_ROOT.items())}
"""


def _slurm_conf(nodes: int, cpus: int, gpus: int) -> str:
    return f"""\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={STATE}/slurm
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile=/run/slurm.log
SlurmdLogFile=/run/slurm.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
# The nodes claim more processors than the machine has, for which Slurm would drain them.
SlurmdParameters=config_overrides
# Short waits, so that lost nodes, cancelled jobs and requeues take seconds.
SchedulerParameters=batch_sched_delay=0,bf_interval=1
ReturnToService=2
KillWait=5
SlurmdTimeout=30
AuthInfo=cred_expire=10
NodeName=node[1-{nodes}] CPUs={cpus} RealMemory=4096 {f"Gres=gpu:{gpus}" if gpus else ""}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
