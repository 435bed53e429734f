"""Finds the GPUs that a Slurm job holds on each node, which only the controller knows."""

import functools
import re
import subprocess
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._environ import hostlist

_ANSWER_TIME = 120
_IN_TRES = re.compile(r"gpu(?::[^:=,]+)?[:=](\d+)(?:,|$)")
_NODES = re.compile(r"^\s*Nodes=(\S+) .* GRES=(\S*)", re.MULTILINE)
_OF_A_TYPE = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)")


def per_task(env: Mapping[str, str]) -> int:
    """Says how many GPUs the job asked for with each task; 0 if it did not ask in that way."""
    counts = [item.rpartition(":")[2] for item in env.get("SLURM_GPUS_PER_TASK", "").split(",")]
    counts = list(filter(None, counts)) or _IN_TRES.findall(env.get("SLURM_TRES_PER_TASK", ""))
    return sum(whole_number(count) or 0 for count in counts)


@functools.cache
def by_host(job_id: str) -> Mapping[str, int]:
    """Asks scontrol for the count on each of the job's nodes, all types together."""
    argv = ["scontrol", "--details", "show", "job", job_id]
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_ANSWER_TIME
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _unknown(argv, str(error)) from None
    # The id of an array, or of a heterogeneous job, also brings up the jobs that belong to it.
    records = re.split(r"^(?=JobId=)", done.stdout, flags=re.MULTILINE)
    own = next((record for record in records if record.split()[:1] == [f"JobId={job_id}"]), "")
    shares = {
        host: sum(map(int, _OF_A_TYPE.findall(resources)))
        for hosts, resources in _NODES.findall(own)
        for host in hostlist.expand(hosts)
    }
    if not shares:
        raise _unknown(argv, done.stderr.strip() or "it lists no nodes")
    return shares


def _unknown(argv: list[str], why: str) -> UsageError:
    return UsageError(
        f"cannot learn which GPUs the job has on each node, since `{' '.join(argv)}` failed: {why}. "
        "Make that command work here, or ask Slurm for --gpus-per-node, which does not need it."
    )
