"""From an edit to a finished DDP step in two pods of the test Kubernetes, which share no files with it."""

import itertools
import json
import shutil
import sys

from cluster.kubernetes import IMAGE, Kubernetes, missing

from benchmarks.harness import RANKRUN, ROOT, Row, timed

# Copies the working folder into each running pod, and runs torchrun there, in both at once.
_BY_HAND = """
master=$1; shift; index=0
for pod in "$@"; do
    { kubectl cp . "$pod:/tmp/project" && kubectl exec "$pod" -- python -m torch.distributed.run --nnodes=2 \\
        --node-rank=$index --master-addr="$master" /tmp/project/train.py --steps 1; } & pids+=($!)
    index=$((index + 1))
done
for pid in "${pids[@]}"; do wait "$pid" || exit; done
"""


def rows(bench):
    if reason := missing():
        print(f"skipped: {reason}", file=sys.stderr)
        return
    project, edits = bench.folder / "project", itertools.count()
    project.mkdir()
    script = shutil.copy(ROOT / "examples/train_ddp.py", project / "train.py")

    def after_an_edit(*argv):
        def run():
            with open(script, "a") as file:
                file.write(f"# edit {next(edits)}\n")
            return timed(cluster.command("login", argv), cwd=project)

        return run

    with Kubernetes(2) as cluster:
        pods = ["peer-0", "peer-1"]
        for pod in pods:
            cluster.kubectl("run", pod, f"--image={IMAGE}")
        cluster.kubectl("wait", "--for=condition=Ready", "pod", *pods)
        master = json.loads(cluster.kubectl("get", "pod", pods[0], "--output=json"))["status"]["podIP"]
        ours = [*RANKRUN, "--via=kubernetes", f"--image={IMAGE}", "--nnodes=2", "--keep-warm=600"]
        yield Row(
            "From an edit to a DDP step on 2 pods, --keep-warm",
            after_an_edit(*ours, "train.py", "--steps", "1"),
            after_an_edit("bash", "-c", _BY_HAND, "bash", master, *pods),
            "kubectl cp and torchrun",
            ratio=8,
            runs=5,
        )
