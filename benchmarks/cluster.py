"""Start-up across the nodes of the test cluster, which all share this machine's cores."""

import sys

from cluster import Cluster, missing

from benchmarks.harness import RANKRUN, ROOT, TORCHRUN, Row, timed

# Runs the rest of its words on each of the hosts at once, with {} as the host's number from 0.
_ON_EACH = """
hosts=$1; shift; index=0
for host in $hosts; do
    ssh "$host" "${@//\\{\\}/$index}" & pids+=($!); index=$((index + 1))
done
for pid in "${pids[@]}"; do wait "$pid" || exit; done
"""
_NOTHING = ["--no-python", "true"]


def rows(bench):
    if reason := missing():
        print(f"skipped: {reason}", file=sys.stderr)
        return

    def timing(cluster, *argv):
        words = cluster.command("login", [str(word) for word in argv])
        return lambda: timed(words, cwd=bench.folder)

    def bare_ssh(cluster, hosts, *argv):
        return timing(cluster, "bash", "-c", _ON_EACH, "bash", " ".join(hosts), *argv)

    with Cluster(3) as cluster:
        allocation = ["salloc", "--quiet", "--nodes=3"]
        for name, ours, peer in (
            ("ssh", [*RANKRUN, "--hosts=node[1-3]"], bare_ssh(cluster, cluster.nodes, "true")),
            ("srun", [*allocation, *RANKRUN], timing(cluster, *allocation, "srun", "true")),
        ):
            ours = timing(cluster, *ours, *_NOTHING)
            yield Row(f"--no-python true on 3 nodes, by {name}", ours, peer, f"bare {name}", runs=15)
            yield Row(f"What that adds to bare {name}", _excess(ours, peer), limit=0.3, runs=15)

        script = [ROOT / "examples/train_ddp.py", "--steps", "1"]
        joining = [
            "--nnodes=2",
            "--node-rank={}",
            "--master-addr=node1",
            f"--log-dir={bench.folder}/peer-logs",
        ]
        yield Row(
            "One-step DDP script, 2 nodes of 4 ranks, by ssh",
            timing(cluster, *RANKRUN, "--hosts=node[1-2]:4", *script),
            bare_ssh(cluster, cluster.nodes[:2], *TORCHRUN, *joining, "--nproc-per-node=4", *script),
            "torchrun on each",
            ratio=3,
            runs=5,
        )

    with Cluster(32) as cluster:
        ours = timing(cluster, *RANKRUN, "--hosts=node[1-32]", *_NOTHING)
        yield Row(
            "--no-python true on 32 nodes, by ssh", ours, bare_ssh(cluster, cluster.nodes, "true"), "bare ssh"
        )


def _excess(ours, peer):
    return lambda: ours() - peer()
