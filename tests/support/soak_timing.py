"""One training for each seed: if that is odd one with a rank that is 20% slower, and else a healthy one."""

import json
import random
import time
from pathlib import Path
from typing import NamedTuple

from support import soak_collectives
from support.running import Runner
from support.waiting import until

PROGRAM = Path(__file__).with_name("timed_program.py")
LINES = ("read", "copy", "augment", "layer", "log")
SCENES = ("plain", "jitter", "evaluation", "checkpoint", "one_pause", "unrelated", "pipeline")
LIMIT = 30  # seconds from the first step, for a finding
RIGHT, SILENT = "right rank and line", "silent"


class Training(NamedTuple):
    seed: int = 0
    ranks: int = 3
    costs: dict = {"copy": 0.02}  # noqa: RUF012
    jitter: float = 0.0
    workers: int = 0
    scene: str = "plain"
    chosen: int = 0  # the rank with a part in the scene
    every: int = 10
    slow: tuple = ()
    line: str = ""
    extra: float = 0.0
    seconds: float = 100

    @property
    def words(self):
        return ["-n", self.ranks, "--log-dir=logs", PROGRAM, json.dumps(self._asdict())]


def place(line):
    texts = PROGRAM.read_text("utf-8").splitlines()
    [number] = [number for number, text in enumerate(texts, 1) if text.endswith(f"  # {line}")]
    return f"{PROGRAM}:{number}"


def draw(seed):
    rng = random.Random(seed)
    ranks, step = rng.randint(2, 4), 0.01 * 30 ** rng.random()  # from 10 to 300 ms
    weights = {line: rng.random() for line in LINES}
    weights["read"] /= 2  # or the job could really be starved
    costs = {line: step * weight / sum(weights.values()) for line, weight in weights.items()}
    job = Training(seed, ranks, costs, rng.choice([0, 0.1, 0.3]), chosen=rng.randrange(ranks))
    if seed % 2:
        return job._replace(slow=[job.chosen], line=rng.choice(LINES), extra=step / 5, seconds=LIMIT)
    scene = SCENES[seed // 2 % len(SCENES)]
    return job._replace(
        scene=scene,
        jitter=0.9 if scene == "jitter" else job.jitter,
        workers=rng.randrange(2),
        every=rng.choice([2, 5, 20]),
        seconds=LIMIT,
    )


def run(job, folder, *words, env=None):
    """Returns the verdict, the seconds until the first finding, and the findings."""
    (folder / "stop").unlink(missing_ok=True)
    with Runner(folder) as cli:
        started = cli.start(*words, *job.words, env=env).wait_for("training", timeout=600)
        began = time.monotonic()
        until(lambda: " spent " in started.stderr or "done" in started.stdout, "its end", job.seconds + 120)
        seconds = time.monotonic() - began
        (folder / "stop").touch()
        started.wait().ok()
        findings = cli.report()["findings"]
    return _verdict(job, findings, seconds), seconds, findings


def side_by_side(seeds, folder, count):
    """Yields each job with what `run` gives, as it comes."""

    def run_in(slot, seed):
        return (job := draw(seed)), *run(job, slot.folder, "--keep-warm=120", env=slot.env)

    return soak_collectives.side_by_side(seeds, folder, count, run_in)


def _verdict(job, findings, seconds):
    if not job.slow:
        return "false alarm" if findings else SILENT
    if not findings or seconds > LIMIT:
        return "missed"
    if [(one["kind"], one["ranks"]) for one in findings] != [("straggler", job.slow)]:
        return "wrong rank"
    return RIGHT if findings[0]["where"] == place(job.line) else "wrong line"
