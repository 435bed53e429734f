"""Starts the agents as the tasks of a Slurm step, each with all that the job holds on its node."""

import os
import re
import subprocess

from rankrun._environ import hostlist
from rankrun._transport.dial_back import DialBack

# srun takes these for options. They describe the ranks, and would give an agent one rank's share.
_PER_RANK = re.compile(
    r"(SLURM|SRUN)_(N?TASKS|NPROCS|NNODES|JOB_NUM_NODES|CPUS_PER_|GPUS$|GPUS_PER_|TRES_|DISTRIBUTION"
    r"|CPU_BIND|GPU_BIND|MEM_BIND|HINT|EXACT|EXCLUSIVE|HOSTFILE|OUTPUT|ERROR|LABELIO)"
)
_SHARE = re.compile(r"^\s*Nodes=(\S+) .* GRES=(?:.*,)?gpu:(?:[^:,(]+:)?(\d+)", re.MULTILINE)
_STEP = (
    "--job-name=rankrun",
    "--distribution=arbitrary",  # task N runs on host N of the list
    "--overcommit",
    "--export=ALL",
    "--input=none",
    "--chdir=/",
    # One node's loss is the driver's to judge.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
)


class Slurm(DialBack):
    launcher = "srun"
    cure = "Check that the nodes are in the job's allocation, and up (sinfo)."

    def _submit(self) -> None:
        env, flags = dict(os.environ), list(_STEP)
        if "SLURM_JOB_ID" in env:
            env = {name: value for name, value in env.items() if not _PER_RANK.match(name)}
            flags += ["--overlap", "--whole"]
        if not self._options.mpi_ranks:
            flags += ["--mpi=none", "--cpu-bind=none"]
        script = 'shift "$SLURM_PROCID"; ' + self._script("$1")
        for nodes, gpus in self._steps():
            hosts = ",".join(self._hosts[node] for node in nodes)
            # The user's options come last, and so win.
            srun = [self._words[0], *flags, f"--ntasks={len(nodes)}", f"--nodelist={hosts}", *gpus]
            task = ["/bin/sh", "-c", script, "sh", *map(str, nodes)]
            self._carry(nodes, [*srun, *self._words[1:], *task], self._with_ticket(env))

    def _steps(self) -> list[tuple[list[int], list[str]]]:
        """The nodes of each step, and the option that asks for their GPUs."""
        everyone = list(range(len(self._hosts)))
        gpus = {} if self._options.mpi_ranks else _gpus_by_host()
        counts = set(gpus.values())
        if len(counts) <= 1:
            return [(everyone, [f"--gres=gpu:{count}" for count in counts])]
        # No step may ask for more GPUs a node than the job's poorest node has, but it may for more in all.
        return [([node], [f"--gpus={gpus.get(host, 0)}"]) for node, host in enumerate(self._hosts)]

    def _said(self, node: int) -> str:
        return re.sub(r".*lacks support for cpu binding\n?", "", super()._said(node))


def _gpus_by_host() -> dict[str, int]:
    """If the job asked for GPUs by the task or in all, a step of one task a node gets only some of them."""
    env = os.environ
    counted = (
        "SLURM_GPUS" in env or "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    )
    if not counted or "SLURM_JOB_ID" not in env:
        return {}
    argv = ["scontrol", "--details", "show", "job", env["SLURM_JOB_ID"]]
    try:
        shown = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    shares = _SHARE.findall(shown.decode(errors="replace"))
    return {host: int(count) for hosts, count in shares for host in hostlist.expand(hosts)}
