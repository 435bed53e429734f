"""Works out how many CPUs to ask for each rank. Slurm's default of one would starve its data loading."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun._cli.submit import commands

# With any of these options of sbatch, or their variables, the user has the layout in hand.
_OWN_LAYOUT = re.compile(
    r"-[cnNGpM]|--(cpus|mincpus|cores|exclusive|nt|nodes|gres|gpus|tres|part|cluster|overc)|SBATCH_"
    r"(CPUS|EXCLUSIVE|GRES|GPUS|TRES|CLUSTERS|OVERCOMMIT)"
)
_GPUS = re.compile(r"(?:^|,)gpu:(?:[^,(]*:)?(\d+)(?=$|[,(])")
_ANSWER_TIME = 30
_MOST_WITHOUT_GPUS = 4  # for each rank. `--nodes 1` is often mere habit, and a whole node is dear and rare


def fair_shares(
    values: Mapping[str, Any], asked: Mapping[str, Any], extra: Sequence[str], *, is_array: bool
) -> list[int]:
    """Lists the counts to try, the best first. `asked` and `extra` have the options that sbatch will get.

    A job gets as large a part of a node's CPUs as it takes of its GPUs. One without GPUs that asks for nodes
    gets a few for each rank, unless it is an array, whose tasks are meant to run side by side.
    """
    if "cpus_per_task" in values or any(map(_OWN_LAYOUT.match, [*extra, *os.environ])):
        return []
    nodes = int(str(asked["nodes"] or 1).partition("-")[0])
    ranks = asked.get("ntasks-per-node") or -(-(asked.get("ntasks") or 1) // nodes)
    if total := values.get("gpus"):
        gpus, ranks = total, asked.get("ntasks") or ranks * nodes
    else:
        gpus = values.get("gpus_per_node", 0)
    if not gpus and (is_array or not (asked["nodes"] or asked.get("ntasks-per-node"))):
        return []
    kinds = _node_kinds(values.get("partition") or os.environ.get("SBATCH_PARTITION", ""))
    needed = 1 if total else gpus
    shares = [cpus * gpus // has if gpus else cpus for cpus, has in kinds if has >= needed]
    share = min(shares, default=0) // ranks
    share = share if gpus else min(share, _MOST_WITHOUT_GPUS)
    # A node may keep a core for itself, and a partition may limit CPUs or the memory that goes with them.
    return [count for count in dict.fromkeys([share, share - 1, share // 2]) if count > 1]


def _node_kinds(partitions: str) -> list[tuple[int, int]]:
    """Lists the CPUs and GPUs of each kind of node. It is empty where the site has a default of its own."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SINFO_")}
    argv = ["sinfo", "--noheader", "--exact", "--all", "--format=%P|%c|%G"]
    kinds, names = [], set()
    for line in commands.ask(*argv, env=env, timeout=_ANSWER_TIME)[1].splitlines():
        name, cpus, gres = [*line.split("|"), "", ""][:3]
        is_wanted = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if is_wanted and cpus.isdigit():
            kinds.append((int(cpus), sum(map(int, _GPUS.findall(gres)))))
            names.add(name.rstrip("*"))
    questions = [["config"], *(["partition", name] for name in names)] if kinds else []
    answers = (commands.ask("scontrol", "show", *words, timeout=_ANSWER_TIME)[1] for words in questions)
    return [] if any("DefCpuPerGPU" in answer for answer in answers) else kinds
