"""Reads Slurm's variables: the allocation around this process, and the step that it is a task of.

An sbatch script has SLURM_PROCID and SLURM_NTASKS, yet is one process. Only the SLURM_STEP_ variables
show a task of srun, and only they describe the step whatever options srun was given. Slurm never clears
them, though, so a job submitted from a task, such as an `srun --pty` shell, has that task's.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._environ import ancestry, hostlist
from rankrun._environ.job_variables import contradiction, first_set, number, show

MAX_TASKS = 1_000_000

# Step ids from here up mark the batch script, the container of adopted processes and salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that Linux gives to outgoing connections, and below torch's defaults.
_PORTS = range(20000, 29400)


class Allocation(NamedTuple):
    job_id: str
    hosts: tuple[str, ...]
    tasks: tuple[int, ...]
    """On each host. With no task count requested, Slurm offers one for each processor."""
    tasks_requested: bool
    kind: str
    """What started this process: "sbatch", "salloc", "srun" or "srun --pty"."""


class SlurmStep(NamedTuple):
    job_id: str
    step_id: int
    hosts: tuple[str, ...]
    tasks: tuple[int, ...]
    rank: int
    local_rank: int
    node_index: int
    node_ranks: tuple[int, ...]
    """The ranks on this node, by local rank. They need not be consecutive."""
    master_host: str | None
    """The host of rank 0; None where `--distribution=arbitrary` hides it."""
    master_port: int


def in_step(env: Mapping[str, str]) -> bool:
    """Says whether the variables are those of a task of srun. They are not checked."""
    name = first_set(env, "SLURM_STEP_ID", "SLURM_STEPID")
    if name is None or first_set(env, "SLURM_PROCID") is None:
        return False
    step_id = env[name].strip()
    # Older releases print the special ids as negative numbers.
    special = step_id.startswith("-") or (whole_number(step_id) or 0) >= _FIRST_SPECIAL_STEP
    return not special and not _is_batch_script(env) and not _is_pty_shell(env)


def _is_pty_shell(env: Mapping[str, str]) -> bool:
    """Says whether this comes from the prompt of `srun --pty bash`, whose step's other tasks have ended."""
    first_of_several = env.get("SLURM_PROCID") == "0" and env.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    pid = whole_number(env.get("SLURM_TASK_PID", "")) or 0
    return "SLURM_PTY_PORT" in env and first_of_several and ancestry.from_prompt(pid)


def _is_batch_script(env: Mapping[str, str]) -> bool:
    """Says whether Slurm's daemon calls this task the job's script. No variable says so."""
    pid = whole_number(env.get("SLURM_TASK_PID", ""))
    return pid is not None and ancestry.parent_title(pid) == f"slurmstepd: [{env.get('SLURM_JOB_ID')}.batch]"


def allocation(env: Mapping[str, str]) -> Allocation | None:
    """Returns the allocation around this process. In a task of srun, `hosts` and `tasks` are the step's."""
    if (parts := components(env)) and not in_step(env):
        return _joined([part for part in map(allocation, parts) if part])
    job = first_set(env, "SLURM_JOB_ID", "SLURM_JOBID")
    nodes = first_set(env, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    # A login adopted by pam_slurm_adopt has a job id and nothing else.
    if job is None or nodes is None:
        return None
    if in_step(env):
        return Allocation(env[job], *_step_layout(env), True, "srun")
    if _is_pty_shell(env):
        return Allocation(env[job], *_step_layout(env), True, "srun --pty")
    hosts = _hosts(env, nodes, first_set(env, "SLURM_JOB_NUM_NODES", "SLURM_NNODES"))
    total = first_set(env, "SLURM_NTASKS", "SLURM_NPROCS")
    _require(env, job, "SLURM_TASKS_PER_NODE")
    has_step = first_set(env, "SLURM_STEP_ID", "SLURM_STEPID") is not None
    from_task = has_step and _is_batch_script(env)
    is_limit = "SLURM_NTASKS_PER_NODE" in env
    tasks = _tasks(env, "SLURM_TASKS_PER_NODE", nodes, len(hosts), None if from_task or is_limit else total)
    if is_limit and total and not from_task and number(env, total, 1) != sum(tasks):
        tasks = _spread(env, total, tasks)
    # A count that does not fit the layout was inherited from the task that submitted the job.
    counted = total is not None and number(env, total, 1) == sum(tasks)
    requested = counted or first_set(env, "SLURM_NTASKS_PER_NODE") is not None
    batch = from_task or ("SLURM_PROCID" in env and not has_step)
    if requested and len(hosts) > 1:
        tasks = _within(tasks, _room(env, env[job], hosts, sum(tasks)), exact=total is not None)
    return Allocation(env[job], hosts, tasks, requested, "sbatch" if batch else "salloc")


def _spread(env: Mapping[str, str], total: str, tasks: tuple[int, ...]) -> tuple[int, ...]:
    """Deals out the tasks as srun does, where `-n 3 --ntasks-per-node 2` has Slurm list 2 for each node."""
    each, more = divmod(count := number(env, total, 1), len(tasks))
    if not len(tasks) <= count < sum(tasks):
        raise contradiction(env, f"the layout has {sum(tasks)} tasks", "SLURM_TASKS_PER_NODE", total)
    return tuple(each + (host < more) for host in range(len(tasks)))


def _room(env: Mapping[str, str], job_id: str, hosts: Sequence[str], total: int) -> list[int]:
    """Returns the most tasks that srun would put on each host. SLURM_TASKS_PER_NODE counts only CPUs."""
    from rankrun._environ import slurm_gpus

    limit = whole_number(env.get("SLURM_NTASKS_PER_NODE", "")) or MAX_TASKS
    gpus_each, per_gpu = slurm_gpus.per_task(env), whole_number(env.get("SLURM_NTASKS_PER_GPU", ""))
    settled = limit * len(hosts) <= total
    if settled or not (gpus_each or (per_gpu and "SLURM_GPUS" in env)):
        return [limit] * len(hosts)
    gpus = slurm_gpus.by_host(job_id)
    return [min(limit, gpus.get(host, 0) * (per_gpu or 1) // (gpus_each or 1)) for host in hosts]


def _within(tasks: tuple[int, ...], room: Sequence[int], *, exact: bool) -> tuple[int, ...]:
    """Moves tasks from the hosts that have too many to the first with room. Unless `exact`, some may go."""
    if exact and sum(room) < sum(tasks):
        return tasks  # Slurm would have refused this limit, so it is left over from another job
    kept = list(map(min, tasks, room))
    spare = sum(tasks) - sum(kept)
    for host, most in enumerate(room):
        moved = min(spare, most - kept[host])
        kept[host] += moved
        spare -= moved
    return tuple(kept)


def components(env: Mapping[str, str]) -> list[dict[str, str]]:
    """Returns the variables of each component of a heterogeneous job, named as a plain job's; or none."""
    job = env.get("SLURM_JOB_ID")
    if not job or env.get("SLURM_JOB_ID_HET_GROUP_0") != job:
        return []
    groups: dict[int, dict[str, str]] = {}
    for name, value in env.items():
        plain, _, group = name.partition("_HET_GROUP_")
        if (index := whole_number(group)) is not None:
            groups.setdefault(index, {})[plain] = value
    for index, group_env in groups.items():
        needed = (f"SLURM_{name}_HET_GROUP_{index}" for name in ("JOB_ID", "JOB_NODELIST"))
        _require(env, "SLURM_JOB_ID_HET_GROUP_0", *needed)
        if "SLURM_PROCID" in env:
            group_env["SLURM_PROCID"] = env["SLURM_PROCID"]  # it tells sbatch from salloc
    return [groups[index] for index in sorted(groups)]


def _joined(parts: Sequence[Allocation]) -> Allocation:
    hosts = tuple(host for part in parts for host in part.hosts)
    if len(set(hosts)) < len(hosts):
        raise UsageError(
            f"the components of Slurm job {parts[0].job_id} share a node, whose ranks would all run in one "
            f"of them. Ask for separate nodes, or run srun --het-group=0-{len(parts) - 1} rankrun ..."
        )
    tasks = tuple(count if part.tasks_requested else 1 for part in parts for count in part.tasks)
    return parts[0]._replace(hosts=hosts, tasks=tasks, tasks_requested=any(p.tasks_requested for p in parts))


def distribution(env: Mapping[str, str]) -> str:
    """Says how the job asked for its tasks to be dealt to nodes, such as "cyclic"; empty if it did not."""
    return re.split("[:,=]", env.get("SLURM_DISTRIBUTION", "").lower())[0]


def ranks_by_host(env: Mapping[str, str], tasks: Sequence[int]) -> list[list[int]]:
    """Numbers the tasks as srun would: in blocks, or in turns if the job's --distribution says so."""
    plane = whole_number(env.get("SLURM_DIST_PLANESIZE", ""))
    at_a_time = {"cyclic": 1, "plane": plane}.get(distribution(env)) or MAX_TASKS
    turns = sorted((task // at_a_time, host) for host, count in enumerate(tasks) for task in range(count))
    ranks: list[list[int]] = [[] for _ in tasks]
    for rank, (_, host) in enumerate(turns):
        ranks[host].append(rank)
    return ranks


def step(env: Mapping[str, str]) -> SlurmStep | None:
    """Returns the step that this process is a task of; None in an sbatch script, under salloc or elsewhere.

    A launcher inside the step passes on these variables, and Hydra mixes them with the batch script's, so
    ask only when Slurm is the innermost launcher.
    """
    if not in_step(env):
        return None
    step_name = first_set(env, "SLURM_STEP_ID") or "SLURM_STEPID"
    job = first_set(env, "SLURM_JOB_ID", "SLURM_JOBID") or "SLURM_JOB_ID"
    nodes, layout = "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"
    _require(env, step_name, job, "SLURM_NODEID", "SLURM_LOCALID")
    hosts, tasks = _step_layout(env)
    rank, local_rank = number(env, "SLURM_PROCID"), number(env, "SLURM_LOCALID")
    node = number(env, "SLURM_NODEID")
    if rank >= sum(tasks):
        raise contradiction(env, "the step has no such task", "SLURM_PROCID", layout)
    if node >= len(hosts):
        raise contradiction(env, "the step has no such node", "SLURM_NODEID", nodes)
    if local_rank >= tasks[node]:
        raise contradiction(env, f"node {node} has no such task", "SLURM_LOCALID", layout)
    step_id = number(env, step_name)
    node_ranks = _node_ranks(env, rank, local_rank, tasks[node])
    port = port_of_step(env, number(env, job), step_id)
    master = _master_host(env, hosts)
    return SlurmStep(env[job], step_id, hosts, tasks, rank, local_rank, node, node_ranks, master, port)


def _step_layout(env: Mapping[str, str]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    nodes, layout = "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"
    _require(env, first_set(env, "SLURM_STEP_ID") or "SLURM_STEPID", nodes, layout)
    hosts = _hosts(env, nodes, first_set(env, "SLURM_STEP_NUM_NODES"))
    return hosts, _tasks(env, layout, nodes, len(hosts), first_set(env, "SLURM_STEP_NUM_TASKS"))


def _require(env: Mapping[str, str], evidence: str, *names: str) -> None:
    if absent := [name for name in names if not env.get(name)]:
        raise UsageError(
            f"{show(env, evidence)} says that Slurm started this process, but there is no "
            f"{', '.join(absent)}. Pass on all of Slurm's variables, or unset {evidence}."
        )


def hosts_in(env: Mapping[str, str], name: str) -> list[str]:
    try:
        hosts = hostlist.expand(env[name])
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    if not hosts:
        raise UsageError(f"{show(env, name)} names no host. Correct it or unset it.")
    return hosts


def _hosts(env: Mapping[str, str], name: str, total: str | None) -> tuple[str, ...]:
    hosts = hosts_in(env, name)
    if total and number(env, total, 1) != len(hosts):
        raise contradiction(env, f"the list has {len(hosts)} hosts", name, total)
    return tuple(hosts)


def _tasks(
    env: Mapping[str, str], name: str, nodes: str, node_count: int, total: str | None
) -> tuple[int, ...]:
    runs = []
    for word in env[name].split(","):
        first, bracket, rest = word.strip().partition("(x")
        tasks = whole_number(first)
        repeats = whole_number(rest[:-1] if rest.endswith(")") else "") if bracket else 1
        if tasks is None or not repeats:
            raise UsageError(f"{show(env, name)} must have the form 4,2(x3). Correct it or unset it.")
        if tasks > MAX_TASKS:
            raise UsageError(f"{show(env, name)} puts more than {MAX_TASKS:,} tasks on a node. Correct it.")
        runs.append((tasks, repeats))
    if sum(repeats for _, repeats in runs) != node_count:
        raise contradiction(env, f"the list has {node_count} hosts", name, nodes)
    layout = tuple(tasks for tasks, repeats in runs for _ in range(repeats))
    if total and number(env, total, 1) != sum(layout):
        raise contradiction(env, f"the layout has {sum(layout)} tasks", name, total)
    return layout


def _node_ranks(env: Mapping[str, str], rank: int, local_rank: int, local_size: int) -> tuple[int, ...]:
    if not env.get("SLURM_GTIDS"):
        # With no list, as after a wrapper that keeps only some variables, take Slurm's default blocks.
        if local_rank > rank:
            raise contradiction(env, "a local rank cannot exceed the rank", "SLURM_LOCALID", "SLURM_PROCID")
        return tuple(range(rank - local_rank, rank - local_rank + local_size))
    words = env["SLURM_GTIDS"].split(",")
    ranks = tuple(n for word in words if (n := whole_number(word.strip())) is not None)
    if len(ranks) != len(words):
        raise UsageError(f"{show(env, 'SLURM_GTIDS')} must have the form 0,3,5. Correct it or unset it.")
    if len(ranks) != local_size:
        why = f"this node has {local_size} tasks"
        raise contradiction(env, why, "SLURM_GTIDS", "SLURM_STEP_TASKS_PER_NODE")
    if ranks[local_rank] != rank:
        why = f"task {local_rank} of this node is rank {ranks[local_rank]}"
        raise contradiction(env, why, "SLURM_GTIDS", "SLURM_PROCID")
    return ranks


def _master_host(env: Mapping[str, str], hosts: tuple[str, ...]) -> str | None:
    # Every other distribution puts rank 0 on the step's first node.
    return None if env.get("SLURM_DISTRIBUTION") == "arbitrary" and len(hosts) > 1 else hosts[0]


def port_of_step(env: Mapping[str, str], job_id: int, step_id: int) -> int:
    reserved = env.get("SLURM_STEP_RESV_PORTS", "").strip("[] ").replace("-", ",").partition(",")[0]
    port = whole_number(reserved)
    if port and port < 65536:
        return port
    # The stride keeps the steps of neighbouring jobs, which often share a node, apart.
    return _PORTS[(job_id * 97 + step_id) % len(_PORTS)]
