"""Starts the agents as the tasks of a Slurm step, each with all that the job holds on its node."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping

from rankrun._environ import slurm, slurm_gpus
from rankrun._transport.dial_back import DialBack

# srun takes these for options. They describe the ranks, and would give an agent one rank's share.
_PER_RANK = re.compile(
    r"(SLURM|SRUN)_(N?TASKS|NPROCS|NNODES|JOB_NUM_NODES|CPUS_PER_|GPUS($|_PER_|_HET_|_PACK_)|TRES_"
    r"|DISTRIBUTION|CPU_BIND|GPU_BIND|MEM_BIND|HINT|EXACT|EXCLUSIVE|HOSTFILE|OUTPUT|ERROR|LABELIO)"
)
# The agents' step has its own, and a task of srun would have the job's.
_OF_THE_JOB = re.compile(r"SLURM_(JOB_NAME|JOB_NODELIST|NODELIST|JOB_ID|JOBID)$")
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
        for nodes, wanted, job in self._steps():
            hosts = ",".join(self._hosts[node] for node in nodes)
            # The user's options come last, and so win.
            srun = [self._words[0], *flags, f"--ntasks={len(nodes)}", f"--nodelist={hosts}", *wanted]
            script = f'shift "$SLURM_PROCID"; {_restoring(job)}; {self._script("$1")}'
            task = ["/bin/sh", "-c", script, "sh", *map(str, nodes)]
            self._carry(nodes, [*srun, *self._words[1:], *task], self._with_ticket(env))

    def _steps(self) -> Iterator[tuple[list[int], list[str], Mapping[str, str]]]:
        """The nodes of each step, the options that ask for their share, and the job's variables for them."""
        everyone = list(range(len(self._hosts)))
        components = slurm.components(os.environ)
        if not components:
            yield from ((nodes, gpus, os.environ) for nodes, gpus in self._by_gpus(everyone, os.environ))
            return
        hosts_of = [slurm.hosts_in(component, "SLURM_JOB_NODELIST") for component in components]
        group_of = {host: group for group, hosts in enumerate(hosts_of) for host in hosts}
        listed = ",".join(component["SLURM_JOB_NODELIST"] for component in components)
        whole = {
            **{name: value for name, value in os.environ.items() if "_HET_GROUP_" in name},
            **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), listed),
            **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), os.environ["SLURM_JOB_ID"]),
            "SLURM_JOB_NUM_NODES": str(len(group_of)),
        }
        for group, component in enumerate(components):
            if own := [node for node in everyone if group_of.get(self._hosts[node], 0) == group]:
                for nodes, gpus in self._by_gpus(own, component):
                    yield nodes, [f"--het-group={group}", *gpus], component | whole

    def _by_gpus(self, nodes: list[int], job: Mapping[str, str]) -> list[tuple[list[int], list[str]]]:
        """If the job asked for GPUs by the task or in all, a step of one task a node gets only some."""
        counted = "SLURM_GPUS" in job or slurm_gpus.per_task(job)
        if not counted or "SLURM_JOB_ID" not in job or self._options.mpi_ranks:
            return [(nodes, [])]
        gpus = slurm_gpus.by_host(job["SLURM_JOB_ID"])
        if len(counts := set(gpus.values())) == 1:
            return [(nodes, [f"--gres=gpu:{count}" for count in counts if count])]
        # No step may ask for more GPUs a node than the job's poorest node has, but it may for more in all.
        return [([node], [f"--gpus={gpus.get(self._hosts[node], 0)}"]) for node in nodes]

    def _said(self, node: int) -> str:
        return re.sub(r".*lacks support for cpu binding\n?", "", super()._said(node))


def _restoring(job: Mapping[str, str]) -> str:
    """Shell text that gives an agent the job's variables back, in place of those of its own step."""
    settings = [
        f"export {name}={shlex.quote(value)}"
        for name, value in job.items()
        if "SLURM_JOB_ID" in job and name.isidentifier() and "_BIND" not in name
        if _PER_RANK.match(name) or _OF_THE_JOB.match(name)
    ]
    return "; ".join(["unset SLURM_OVERCOMMIT", *settings])
