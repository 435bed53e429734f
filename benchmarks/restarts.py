"""Getting back to work: after a failure, and after an edit."""

import itertools
import json
import os
import shutil
import statistics
import subprocess

from benchmarks.harness import RANKRUN, ROOT, TORCHRUN, Failed, Row, finished, timed

# The monotonic clock is the machine's, so one process can subtract another's reading.
DIES_ONCE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    os.write(1, f"working {time.monotonic()}\\n".encode())
elif dist.get_rank() == 1:
    os.write(1, f"dying {time.monotonic()}\\n".encode())
    os._exit(1)
dist.barrier()
dist.destroy_process_group()
"""
DIES_OFTEN = """
import json, os, sys, time, psutil, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    agent = psutil.Process().parent()
    helpers = [agent, agent.parent().parent()]
    memory, files = sum(one.memory_info().rss for one in helpers), sum(one.num_fds() for one in helpers)
    print(json.dumps([time.monotonic(), memory / 2**20, files]))
    os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] != sys.argv[1])
if os.environ["TORCHELASTIC_RESTART_COUNT"] != sys.argv[1]:
    time.sleep(600)
"""


def rows(bench):
    (bench.folder / "dies_once.py").write_text(DIES_ONCE)

    def recovery(launcher, **env):
        words = [*launcher, "--nproc-per-node", 4, "--max-restarts", 1, "dies_once.py"]
        lines = [
            line.split() for line in finished(words, cwd=bench.folder, env=os.environ | env)[1].splitlines()
        ]
        died, working = (
            [float(line[1]) for line in lines if line[:1] == [word]] for word in ("dying", "working")
        )
        if not died or len(working) != 4:
            raise Failed("the ranks did not all come back")
        return max(working) - died[0]

    yield Row(
        "From a rank's death to a working group, 4 ranks",
        ours=lambda: recovery(RANKRUN),
        peer=lambda: recovery(TORCHRUN, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"),
        peer_name="torchrun",
        ratio=15,
    )
    yield from _reruns(bench)
    yield from _many(bench)


def _reruns(bench):
    script = shutil.copy(ROOT / "examples/train_ddp.py", bench.folder)
    env = os.environ | {"XDG_STATE_HOME": str(bench.folder / "state")}

    def rerun(*launcher):
        with open(script, "a") as file:
            file.write("# edited\n")
        return timed([*launcher, "--nproc-per-node", 4, script, "--steps", 1], cwd=bench.folder, env=env)

    try:
        rerun(*RANKRUN, "--keep-warm", 300)
        yield Row(
            "Rerun of the edited DDP script with --keep-warm",
            ours=lambda: rerun(*RANKRUN, "--keep-warm", 300),
            peer=lambda: rerun(*TORCHRUN),
            peer_name="torchrun",
            ratio=10,
        )
    finally:
        subprocess.run([*RANKRUN, "stop"], env=env, capture_output=True, timeout=60)


def _many(bench):
    """The last tenth of a long series of restarts, beside its second tenth."""
    count = 40 if bench.quick else 200
    (bench.folder / "dies_often.py").write_text(DIES_OFTEN)
    words = [*RANKRUN, "-n", 4, "--max-restarts", count, "dies_often.py", count]
    printed = finished(words, cwd=bench.folder)[1]
    moments, memory, files = zip(
        *(json.loads(line) for line in printed.splitlines() if line[:1] == "["), strict=True
    )
    gaps = [later - earlier for earlier, later in itertools.pairwise(moments)]
    for name, unit, series in (("Time", "s", gaps), ("Memory", "MB", memory), ("Descriptors", "", files)):
        early, late = (
            statistics.median(part) for part in (series[count // 10 : count // 5], series[-count // 10 :])
        )
        yield Row(
            f"{name} at the end of {count} restarts",
            ours=lambda late=late: late,
            peer=lambda early=early: early,
            peer_name="early on",
            ratio=0.8,
            runs=1,
            unit=unit,
            warm_up=False,
        )
