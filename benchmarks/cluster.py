"""Start-up across the nodes of the test cluster, which all share this machine's cores."""

import itertools
import shutil
import sys
from functools import partial

from cluster import Cluster, missing

from benchmarks.harness import RANKRUN, ROOT, TORCHRUN, Mismatch, Row, finished, timed

# Runs the rest of its words on each of the hosts at once, with {} as the host's number from 0.
_ON_EACH = """
hosts=$1; shift; index=0
for host in $hosts; do
    ssh "$host" "${@//\\{\\}/$index}" & pids+=($!); index=$((index + 1))
done
for pid in "${pids[@]}"; do wait "$pid" || exit; done
"""
_PROJECT = "/dev/shm/project"  # each machine has its own /dev/shm and /run
_COPY_AND_RUN = """
for host in node1 node2; do rsync -a --delete ./ "$host:$PWD-copy/" & done; wait
"$@"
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

        yield from _edit_to_step(bench, cluster, joining)

    with Cluster(32) as cluster:
        ours = timing(cluster, *RANKRUN, "--hosts=node[1-32]", *_NOTHING)
        yield Row(
            "--no-python true on 32 nodes, by ssh", ours, bare_ssh(cluster, cluster.nodes, "true"), "bare ssh"
        )


def _edit_to_step(bench, cluster, joining):
    """An edit of one module of a project that only the login node has, up to the end of a DDP step."""
    if not shutil.which("rsync"):
        print("skipped: the edit's row needs rsync", file=sys.stderr)
        return
    project, edits = cluster.path("login", _PROJECT), itertools.count()
    project.mkdir()
    shutil.copy(ROOT / "examples/train_ddp.py", project / "ddp.py")
    (project / "train.py").write_text("import ddp, settings\nddp.main()\nprint(settings.VERSION)\n")
    script = ["--nproc-per-node=4", "train.py", "--steps", "1"]

    def after_an_edit(*argv):
        # Of a new length, since Python and rsync take a file of the same size and second for the same.
        version = f"edit{'s' * next(edits)}."
        (project / "settings.py").write_text(f"VERSION = {version!r}\n")
        words = cluster.command("login", ["env", f"--chdir={_PROJECT}", *map(str, argv), *script])
        seconds, printed = finished(words, cwd=bench.folder)
        if printed.count(version) != 8:
            raise Mismatch(f"not every rank saw the edit:\n{printed[-2000:]}")
        return seconds

    on_each = ["bash", "-c", _ON_EACH, "bash", "node1 node2", "env", f"--chdir={_PROJECT}-copy"]
    ours = partial(after_an_edit, *RANKRUN, "--hosts=node[1-2]", "--keep-warm=300")
    with cluster.login_noise(banner="", bashrc="export XDG_STATE_HOME=/run/state\n"):
        ours()
        yield Row(
            "From an edit to a DDP step, 2 nodes of 4 ranks with no shared files, by ssh with --keep-warm",
            ours,
            partial(after_an_edit, "bash", "-c", _COPY_AND_RUN, "bash", *on_each, *TORCHRUN, *joining),
            "rsync and torchrun",
            ratio=8,
            runs=5,
        )


def _excess(ours, peer):
    return lambda: ours() - peer()
