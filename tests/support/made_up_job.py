"""The files of a job that never ran, at any size: a straggler, a failure, a restart and a leak."""

import json
import random
from collections import defaultdict

TRACEBACK = """\
Traceback (most recent call last):
  File "/srv/train.py", line 41, in <module>
    loss.backward()
  File "/env/site-packages/torch/_tensor.py", line 625, in backward
    torch.autograd.backward(
  File "/env/site-packages/torch/autograd/__init__.py", line 354, in backward
    _engine_run_backward(
  File "/env/site-packages/torch/autograd/graph.py", line 841, in _engine_run_backward
    return Variable._execution_engine.run_backward(
RuntimeError: CUDA error: uncorrectable ECC error encountered
"""
SECONDS, FIRST_END, SECOND_START = 1200, 500, 530


def culprits(size):
    """The rank that is slow, and the one that fails in both attempts."""
    return size * 3 // 8, size - 1


def write(folder, size, text=""):
    """`text` is added to every name, message and log."""
    slow, bad = culprits(size)
    (folder / "attempt-0").mkdir(parents=True)

    def attempt(seconds, logs):
        ends = {bad: {"exit_code": 1, "signal": None, "seconds": seconds - 2}}
        ranks = [
            {"rank": rank, "local_rank": rank % 8, "host": f"node{rank // 8}{text}", "pid": 100 + rank}
            | {"log": f"/gone/{logs}rank-{rank}.log"}
            | ends.get(rank, {"exit_code": None, "signal": 15, "seconds": seconds})
            for rank in range(size)
        ]
        log = f"step 700 in {logs or 'the end'}{text}\n{TRACEBACK}"
        (folder / f"{logs}rank-{bad}.log").write_bytes(log.encode(errors="surrogateescape"))
        cause = {
            "ranks": [bad],
            "host": ranks[bad]["host"],
            "kind": "exception",
            "traceback": TRACEBACK + text,
        }
        return {
            "status": "failed",
            "causes": [cause | {"message": TRACEBACK.splitlines()[-1] + text}],
            "ranks": ranks,
        }

    message = f"the others spent 40% of the time waiting for rank {slow}, which was in its DataLoader{text}"
    report = attempt(SECONDS - SECOND_START - 5, "") | {
        "format": 1,
        "exit_code": 1,
        "text": f"rankrun: job failed{text}",
        "attempts": [attempt(FIRST_END - 20, "attempt-0/")],
        "findings": [
            {
                "kind": "straggler",
                "ranks": [slow],
                "message": message,
                "where": f"data.py:19{text}",
                "step": 300,
            }
        ],
        "job": {
            "id": f"made-up{text}",
            "command": f"train.py{text}",
            "folder": text,
            "started": 1.8e9,
            "seconds": SECONDS,
            "torch": f"2.13{text}",
        },
    }
    (folder / "report.json").write_text(json.dumps(report))
    (folder / "timeline.json").write_text(json.dumps(_timeline(size, text)))
    return folder


def _timeline(size, text):
    slow, bad = culprits(size)
    count, noise = min(240, 60_000 // size), random.Random(size).random
    times = [SECONDS * (index + 1) / count for index in range(count)]
    series = defaultdict(lambda: [[None] * count for _ in range(size)])
    for index, now in enumerate(times):
        since, is_slowed = now - (SECOND_START if now > SECOND_START else 20), 200 < now < 1000
        for rank in range(size) if since > 0 and not FIRST_END < now <= SECOND_START else ():
            loads, waits = is_slowed and rank == slow, is_slowed and rank != slow
            values = {
                "step": int(since * 2),
                "step_seconds": 0.3 + 0.25 * is_slowed + noise() / 50,
                "waiting": 0.05 + 0.45 * waits + noise() / 20,
                "loading": 0.02 + 0.45 * loads,
                "cpu": 1 - 0.4 * loads + noise() / 20,
                "memory": 3e9 + since * 4e6 * (rank == bad) + rank % 8 * 4e7,
                "gpu_memory": 6.1e10,
                "line": 2 if loads else 1 if waits else 0,
            }
            for name, value in values.items():
                series[name][rank][index] = round(value, 3)
    lines = [
        ("train.py:39", "loss = model(batch)", "running", 700 * size, 0, 710),
        ("train.py:41", "loss.backward()", "waiting", 420 * (size - 1), 0, 430),
        ("data.py:19", "image = decode(path)", "loading", 350 + 23 * size, slow, 373),
    ]
    keys = "where", "source", "doing", "seconds", "rank", "most"
    return series | {
        "format": 1,
        "times": times,
        "attempts": [{"began": 0, "ended": FIRST_END}, {"began": SECOND_START - 5, "ended": SECONDS}],
        "lines": [
            dict(zip(keys, (where + text, source + text, *rest), strict=True))
            for where, source, *rest in lines
        ],
    }
