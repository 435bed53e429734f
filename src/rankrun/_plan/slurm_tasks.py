"""Makes the variables that srun would give each rank, had it started the ranks and not their agents.

Programs that read SLURM_PROCID and its like would otherwise see one task on each node.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from rankrun._base.numbers import whole_number
from rankrun._environ import slurm
from rankrun._model.options import Options
from rankrun._model.ranks import RankSpec

_NUMBERED = re.compile(r"(.*?)(\d*)", re.ASCII)


def task_variables(
    rank_specs: Iterable[RankSpec], env: Mapping[str, str], options: Options
) -> dict[int, dict[str, str]]:
    """Returns the variables by rank, for all ranks of one attempt, without any that --env sets."""
    by_node: dict[int, list[RankSpec]] = {}
    for rank_spec in sorted(rank_specs):
        by_node.setdefault(rank_spec.node_rank, []).append(rank_spec)
    nodes = [by_node[node_rank] for node_rank in sorted(by_node)]
    common = _of_the_step(nodes, env, options)
    found = {}
    for index, node in enumerate(nodes):
        of_node = common | {"NODEID": index, "GTIDS": ",".join(str(rank_spec.rank) for rank_spec in node)}
        for rank_spec in node:
            values = of_node | {"PROCID": rank_spec.rank, "LOCALID": rank_spec.local_rank}
            named = ((f"SLURM_{name}", str(value)) for name, value in values.items())
            found[rank_spec.rank] = {name: value for name, value in named if name not in (options.env or ())}
    return found


def _of_the_step(
    nodes: Sequence[list[RankSpec]], env: Mapping[str, str], options: Options
) -> dict[str, object]:
    """Returns the values that all ranks share, by their names without SLURM_."""
    tasks = [len(node) for node in nodes]
    runs = ((count, len(list(run))) for count, run in itertools.groupby(tasks))
    layout = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    values: dict[str, object] = {
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(tasks)),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(nodes)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout),
        "STEP_NODELIST": host_list(node[0].host for node in nodes),
        "DISTRIBUTION": "cyclic" if max(tasks) == 1 else "block",
    }
    ranks = [[rank_spec.rank for rank_spec in node] for node in nodes]
    if slurm.distribution(env) in ("block", "cyclic", "plane") and slurm.ranks_by_host(env, tasks) == ranks:
        values["DISTRIBUTION"] = env["SLURM_DISTRIBUTION"]
    # To srun this is a limit that was asked for, so it is absent if none was, and need not be reached.
    limit = whole_number(env.get("SLURM_NTASKS_PER_NODE", ""))
    if options.nproc_per_node or (limit and limit < max(tasks)):
        values["NTASKS_PER_NODE"] = max(tasks)
    return values


def host_list(hosts: Iterable[str]) -> str:
    """Writes hosts in Slurm's short form, such as `node[1-3,7],login`, in the order given."""
    parts = (match.groups() for match in map(_NUMBERED.fullmatch, hosts) if match)
    items = []
    for (stem, numbered), group in itertools.groupby(parts, lambda part: (part[0], bool(part[1]))):
        numbers = [number for _, number in group]
        if numbered and len(numbers) > 1:
            items.append(f"{stem}[{_ranges(numbers)}]")
        else:
            items += [stem + number for number in numbers]
    return ",".join(items)


def _ranges(numbers: Sequence[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
