"""One gloo job for each seed: if that is even a healthy one that looks stuck, and else one with a mismatch.

The jobs mostly sleep, so many run side by side, each in a Slot that keeps torch imported.
"""

import contextlib
import json
import queue
import random
import shlex
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from support.running import ROOT, Result, Runner

PROGRAM = Path(__file__).with_name("soak_program.py")
# Functions of the program.
SCENES = """
    evaluation save compiles pipeline ring schedule halves chain late_group uneven_gather uneven_scatter
    uneven_all_to_all sparse_sum reshaped ddp_join accumulation late_wait crossed_groups second_thread
    background_save caught caught_further_out caught_timeout
""".split()  # noqa: SIM905
_PAUSES = ("sleep", "native", "native-with-gil", "child", "slow-disk", "timer", "pool", "loop")
_BYSTANDERS = ("", "", "sleeper", "logger")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_WITH_DATA = ("all_reduce", "all_reduce", "all_gather", *_ROOTED)
_OPERATIONS = (*_WITH_DATA, "barrier")
_MISTAKES = ("operation", "shape", "dtype", "root", "skipped", "extra")
_TIME_LIMIT = 60

FALSE_STOP, WRONG_RANK, NEVER_ENDED = "false stop", "wrong rank", "ran into its time limit"
FAILURES = FALSE_STOP, WRONG_RANK, NEVER_ENDED
_NOTED_LIMIT = 25  # for a job that may get only a note


class Healthy(NamedTuple):
    seed: int
    ranks: int
    odd: int  # the rank that is late
    bystander: str  # a kind of thread that every rank has
    variant: int  # a scene's own choices follow from it
    step: int  # quick collectives before each scene
    scenes: list[str]
    held: str  # the scene with the pause, or the job's start or end
    pause: str
    seconds: float


class Mismatched(NamedTuple):
    seed: int
    ranks: int
    odd: int
    bystander: str
    variant: int
    step: int  # at which the odd rank errs
    members: list[int]  # of the group in which it does
    operations: list[str]  # in that group, one for each step
    mistake: str
    other: object  # the odd rank's operation, shape or type
    in_step: bool  # each step ends with an all_reduce of all ranks
    last_barrier: bool


class Ending(NamedTuple):
    job: Healthy | Mismatched
    verdict: str  # one of FAILURES, or how it passed
    seconds: float
    result: Result

    def __repr__(self):
        words = ["rankrun", "-n", str(self.job.ranks), str(PROGRAM.relative_to(ROOT)), _argument(self.job)]
        return f"seed {self.job.seed}: {self.verdict}\n{shlex.join(words)}\n{self.result!r}"


def draw(seed):
    rng = random.Random(seed)
    ranks = rng.randint(2, 6)
    common = seed, ranks, rng.randrange(ranks), rng.choice(_BYSTANDERS), rng.randrange(6), rng.randrange(12)
    return _mismatched(rng, *common) if seed % 2 else _healthy(rng, *common)


def _healthy(rng, seed, *common):
    held = [*SCENES, "start", "end"][seed // 2 % (len(SCENES) + 2)]  # in turn, so that few seeds cover all
    scenes = rng.sample(SCENES, rng.randint(0, 2))
    if held in SCENES and held not in scenes:
        scenes.insert(rng.randint(0, len(scenes)), held)
    seconds = rng.uniform(12, 15) if rng.random() < 0.08 else rng.uniform(3, 6)
    return Healthy(seed, *common, scenes, held, rng.choice(_PAUSES), round(seconds, 1))


def _mismatched(rng, seed, ranks, odd, bystander, variant, step):
    others = [rank for rank in range(ranks) if rank != odd]
    members = sorted([odd, *rng.sample(others, rng.choice([ranks - 1, rng.randint(1, ranks - 1)]))])
    mistake = _MISTAKES[seed // 2 % len(_MISTAKES)]
    name = rng.choice({"shape": _WITH_DATA, "dtype": _WITH_DATA, "root": _ROOTED}.get(mistake, _OPERATIONS))
    choices = rng.choice([[name], _OPERATIONS])
    operations = [*rng.choices(choices, k=step), name, *rng.choices(choices, k=rng.randrange(6))]
    other = {
        "operation": rng.choice([one for one in _OPERATIONS if one != name]),
        "shape": rng.choice([(4, 5), (4, 7), (1, 6), (400, 600), (6, 4)]),
        "dtype": rng.choice(["float64", "float16", "int64", "int32"]),
        "extra": rng.choice(_OPERATIONS),
    }.get(mistake)
    in_step, last_barrier = rng.random() < 0.6, rng.random() < 0.7
    return Mismatched(
        seed, ranks, odd, bystander, variant, step, members, operations, mistake, other, in_step, last_barrier
    )


def judge(job, result, report):
    is_noted = report["status"] == "timeout"
    if is_noted and not (_may_only_be_noted(job) and "This may be a deadlock" in result.stderr):
        return NEVER_ENDED
    ended_well = result.returncode == 0 and result.stdout.count("done") == job.ranks
    if isinstance(job, Healthy):
        assert "paused" in result.stdout or not ended_well, f"the scene held nobody back: {job}"
        return "finished" if ended_well else FALSE_STOP
    if ended_well:
        return "unnoticed by gloo"
    sides = [cause["ranks"] for cause in report["causes"]] or [[]]
    tie = len(job.members) == 2 and sides[0] and set(sides[0]) <= set(job.members)
    if sides[0] == [job.odd] or tie:
        return "right rank, but only noted" if is_noted else "right rank"
    return (
        "said to be a tie" if " side may be at fault" in result.stderr and [job.odd] in sides else WRONG_RANK
    )


def _may_only_be_noted(job):
    """Ranks that wait in different groups and have a thread look like the healthy scene `second_thread`.

    So does one rank that is left behind with a root of its own, since the others no longer know theirs.
    """
    if isinstance(job, Healthy) or not job.bystander:
        return False
    if job.mistake == "root":
        return True
    return (len(job.members) < job.ranks or job.variant % 2) and job.mistake in ("skipped", "extra")


class Slot:
    """Runs one job at a time in a folder of its own, and keeps the imports from one to the next."""

    def __init__(self, folder):
        self.folder, self.env = Path(folder), {"XDG_STATE_HOME": str(folder / "state")}

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        return self

    def __exit__(self, *_):
        with Runner(self.folder) as cli:
            for kept in json.loads(cli.run("ps", "--json", env=self.env).ok().stdout):
                cli.run("stop", "--force", kept["id"], env=self.env)

    def warm_up(self):
        """Keeps the imports' time, which is long when all slots begin at once, out of a job's limit."""
        self._run(Healthy(0, 2, 0, "", 0, 0, [], "", "", 0), 10 * _TIME_LIMIT)[0].ok()

    def run(self, job):
        result, report = self._run(job, _NOTED_LIMIT if _may_only_be_noted(job) else _TIME_LIMIT)
        seconds = max(rank["seconds"] or 0 for rank in report["ranks"])
        return Ending(job, judge(job, result, report), seconds, result)

    def _run(self, job, limit):
        words = ["-n", job.ranks, "--keep-warm=120", f"--timeout={limit}", "--log-dir=logs"]
        with Runner(self.folder) as cli:
            (self.folder / "logs/report.json").unlink(missing_ok=True)
            result = cli.run(*words, PROGRAM, _argument(job), env=self.env, timeout=limit + 60)
            assert (self.folder / "logs/report.json").exists(), result
            return result, cli.report()


def side_by_side(seeds, folder, count, run_in=lambda slot, seed: slot.run(draw(seed))):
    """Yields each job's Ending, or what else `run_in` gives, as it comes."""
    idle = queue.SimpleQueue()

    def warm_up(slot):
        slot.warm_up()
        idle.put(slot)

    def run(seed):
        slot = idle.get()
        try:
            return run_in(slot, seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed} cannot be judged") from error
        finally:
            idle.put(slot)

    with contextlib.ExitStack() as stack:
        slots = [stack.enter_context(Slot(folder / str(number))) for number in range(count)]
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        list(pool.map(warm_up, slots))
        yield from (done.result() for done in as_completed([pool.submit(run, seed) for seed in seeds]))


def _argument(job):
    return json.dumps(job._asdict())
