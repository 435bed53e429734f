"""`python -m cluster up|exec|down`: a cluster that outlives the command, for use by hand."""

import argparse
import json
import os
import sys
from pathlib import Path

from cluster import Cluster, ClusterError, missing
from cluster.kubernetes import Kubernetes


def _started_at(pid: int) -> str | None:
    """With the pid, this tells a process from a later one that has the same number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _attach(record: Path) -> Cluster | None:
    if not record.exists():
        return None
    saved = json.loads(record.read_text())
    if _started_at(saved["holders"]["switch"]) != saved["started_at"]:
        return None
    cluster = (Kubernetes if saved.get("kubernetes") else Cluster)(saved["nodes"])
    cluster.holders = saved["holders"]
    return cluster


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cluster", description=__doc__)
    parser.add_argument("--name", default="default", help="which cluster, when there are several")
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="start it")
    up.add_argument("--nodes", type=int, default=3)
    up.add_argument("--kubernetes", action="store_true", help="run Kubernetes in place of sshd and Slurm")
    execute = actions.add_parser("exec", help="run a command, by default a shell, on a host")
    execute.add_argument("host")
    execute.add_argument("command", nargs=argparse.REMAINDER)
    actions.add_parser("down", help="end it, with all that runs on it")
    options = parser.parse_args()
    if reason := missing():
        raise ClusterError(reason)

    record = Path(f"/run/rankrun-cluster-{options.name}.json")
    cluster = _attach(record)
    if options.action == "down":
        if cluster:
            cluster.down()
        record.unlink(missing_ok=True)
    elif options.action == "up":
        if cluster:
            raise ClusterError(f"{options.name} is up already: take it down, or give another --name")
        cluster = (Kubernetes if options.kubernetes else Cluster)(options.nodes, detached=True)
        cluster.up()
        started_at = _started_at(cluster.holders["switch"])
        saved = {"nodes": options.nodes, "holders": cluster.holders, "started_at": started_at}
        record.write_text(json.dumps(saved | {"kubernetes": options.kubernetes}))
        print(*cluster.hosts)
    elif cluster:
        terminal = {"TERM": os.environ.get("TERM", "dumb")}
        words = cluster.command(options.host, options.command or ["bash"], terminal)
        os.execv(words[0], words)
    else:
        raise ClusterError(f"{options.name} is not up: start it with `python -m cluster up`")


if __name__ == "__main__":
    try:
        main()
    except (ClusterError, ValueError) as error:
        sys.exit(f"cluster: {error}")
