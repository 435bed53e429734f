"""Copying a project to three nodes that each have a disk of their own, beside rsync.

A shipment's time is what it adds to a job that does nothing: that job's, less the same job's from a shared
folder. The project is a git work tree of random files in the login node's memory, as are the copies.
"""

import os
import random
import re
import shutil
import sys
import time

from cluster import Cluster, config, missing

from benchmarks.harness import PYTHON, RANKRUN, Row, finished

_PROJECT, _NODES_OWN = "/dev/shm/project", "/dev/shm/own"
_JOB = [*RANKRUN, "--hosts=node[1-3]", "--no-python"]
_RSYNC = f"""
for host in node1 node2 node3; do
    rsync -a --delete --exclude=.git ./ $host:{_NODES_OWN}/rsync/ & pids+=($!)
done
for pid in "${{pids[@]}}"; do wait $pid || exit; done
"""
_PEAK = (
    "import os, sys; print('VmHWM:', os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2][2])"
)


class _Site:
    def __init__(self, cluster, shared):
        self._cluster, self._shared, self._shape = cluster, shared, None
        cluster.path("login", f"{config.HOME}/.bashrc").write_text(f"export XDG_STATE_HOME={_NODES_OWN}\n")
        self._run(shared, *_JOB, "true")  # which makes the nodes' own folders

    def shipment(self, files=2000, megabytes=50, *, again=False):
        return lambda: self.job(files, megabytes, again=again)() - self._run(self._shared, *_JOB, "true")[0]

    def job(self, files=2000, megabytes=50, *, again=False):
        return lambda: self._copy(files, megabytes, again, *_JOB, "true")[0]

    def rsync(self, *, again=False):
        return lambda: self._copy(2000, 50, again, "bash", "-c", _RSYNC)[0]

    def memory(self, megabytes):
        """The driver's peak or an agent's, whichever is more, as a file goes out and another comes back."""
        rank = "[ $RANK != 0 ] || { cp 0/0 back; echo >> back; }; grep VmHWM /proc/$PPID/status"

        def measure():
            said = self._copy(1, megabytes, False, PYTHON, "-c", _PEAK, *_JOB, "sh", "-c", rank)[1]
            self._cluster.path("login", f"{_PROJECT}/back").unlink()
            return max(map(int, re.findall(r"VmHWM:\s+(\d+)", said))) / 1024

        return measure

    def _copy(self, files, megabytes, again, *argv):
        self._write(files, megabytes)
        if again:
            self._run(_PROJECT, *argv)
        else:
            shutil.rmtree(self._shared / "state/rankrun/shipped", ignore_errors=True)
            for node in self._cluster.nodes:
                for folder in ("rsync", "rankrun/projects"):
                    shutil.rmtree(self._cluster.path(node, f"{_NODES_OWN}/{folder}"), ignore_errors=True)
        return self._run(_PROJECT, *argv)

    def _write(self, files, megabytes):
        if self._shape == (files, megabytes):
            return
        self._shape, root, chance = (
            (files, megabytes),
            self._cluster.path("login", _PROJECT),
            random.Random(0),
        )
        shutil.rmtree(root, ignore_errors=True)
        for number in range(files):
            file = root / str(number // 20) / str(number % 20)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"".join(chance.randbytes(10**6 // files) for _ in range(megabytes)))
            os.utime(file, (time.time() - 3600,) * 2)
        self._run(_PROJECT, "sh", "-c", "git init -q && git add --intent-to-add .")

    def _run(self, folder, *argv):
        variables = {"XDG_STATE_HOME": f"{self._shared}/state"}
        return finished(self._cluster.command("login", ["env", "-C", folder, *argv], variables), cwd="/")


def rows(bench):
    if reason := missing():
        print(f"skipped: {reason}", file=sys.stderr)
        return
    with Cluster(3) as cluster:
        site = _Site(cluster, bench.folder)
        first, again = site.rsync(), site.rsync(again=True)
        yield Row(
            "First shipment of 2,000 files and 50 MB to 3 nodes", site.shipment(), first, "rsync", 1 / 1.5
        )
        yield Row("The whole job with that shipment", site.job(), first, "rsync alone")
        yield Row(
            "The same shipment with nothing changed", site.shipment(again=True), again, "rsync", 1, runs=11
        )
        yield Row("The whole job with nothing changed", site.job(again=True), again, "rsync alone")
        for name, larger in (("files", site.shipment(20_000)), ("bytes", site.shipment(megabytes=500))):
            yield Row(
                f"A first shipment of ten times the {name}", larger, site.shipment(), "the first", 0.1, runs=3
            )
        yield Row(
            "Peak memory with a file of 500 MB",
            site.memory(500),
            site.memory(50),
            "50 MB",
            0.9,
            runs=3,
            unit="MB",
        )
