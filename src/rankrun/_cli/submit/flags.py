"""Lists the flags that `rankrun submit` has beside those of a job."""

import json
from collections.abc import Mapping
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.syntax import Flag
from rankrun._model.options import flag

# These go to sbatch as they are.
PASSED_ON = (
    Flag("--time", "T", "Slurm's time limit, such as 30 (minutes) or 12:00:00"),
    Flag("--partition", "NAME", "Slurm's partition", short="-p"),
    Flag("--account", "NAME", "the account to charge", short="-A"),
    Flag("--qos", "NAME", "Slurm's quality of service", short="-q"),
    Flag("--mem", "SIZE", "memory on each node, such as 64G; 0 is all of it"),
    Flag("--dependency", "LIST", "start only after other jobs, as in afterok:123", short="-d"),
    Flag("--array", "LIST", "one job for each index, as in 0-9, 1,3,7 or 0-99%4", short="-a"),
    Flag("--job-name", "NAME", "as squeue shows it", short="-J"),
)
FLAGS = (
    Flag("--nodes", "N", "nodes to ask for", int, short="-N"),
    Flag("--gpus-per-node", "N", "GPUs on each node; by default each gets one rank", int),
    Flag("--gpus", "N", "GPUs in all; likewise", int),
    Flag("--cpus-per-task", "N", "CPUs for each rank; by default its GPUs' share of the node's", int),
    *PASSED_ON,
    Flag("--sbatch", "OPTION", "any other option of sbatch, as in --sbatch=--constraint=a100", repeats=True),
    Flag("--warn-before", "S", "seconds before the limit at which preempted() turns true", float),
    Flag("--max-requeues", "K", "how often the job may be put back in the queue (10)", int),
    Flag("--freeze", "", "run the code as it is now, whatever is edited later (default); or --no-freeze"),
    Flag("--no-freeze", turns_off="freeze"),
    Flag("--wait", "", "follow the output, and exit as the job does"),
    Flag("--dry-run", "", "print the script, and submit nothing"),
    # How the script calls back
    Flag("--in-job", "FOLDER"),
    Flag("--frozen", "FOLDER"),
    Flag("--checkout", "JSON", read=json.loads),
)
SYNTAX = parser.job_syntax(FLAGS)
KEYS = {one.key for one in FLAGS} - {"dry_run"}
_SLURM_CHOOSES = "where Slurm chooses the nodes"
REFUSED = {
    **dict.fromkeys(("hosts", "hostfile", "node_rank", "keep_warm"), _SLURM_CHOOSES),
    "detach": "which returns at once by itself",
}
_LOWEST = {"nodes": 1, "cpus_per_task": 1, "gpus": 0, "gpus_per_node": 0, "max_requeues": 0, "warn_before": 0}


def check_ranges(values: Mapping[str, Any]) -> None:
    for key, lowest in _LOWEST.items():
        if not lowest <= values.get(key, lowest) <= 65535:
            raise UsageError(f"{flag(key)} must be from {lowest} to 65535, not {values[key]}.")
