"""Implements `rankrun stacks`."""

import sys
from typing import Any

from rankrun._cli.live import batch, finding
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail, say
from rankrun._model import stack_groups
from rankrun._model.frame import Companion, Frame
from rankrun._observers.inspect import client
from rankrun._observers.inspect.requests import AskStacks
from rankrun._records import registry

_NATIVE_TIME = 70.0
_STEP_TIME = 120


def show(given: str | None, values: dict[str, Any]) -> int:
    job = finding.with_ranks(given)
    if job.is_batch:
        return _of_batch(job, values)
    if not (entry := job.entry):
        return fail(f"job {job.id} {job.whereabouts()}")
    native = "native" in values
    try:
        found = client.ask(entry, AskStacks(native), _NATIVE_TIME if native else client.ANSWER_TIME)
    except client.Silent:
        over = entry not in registry.entries()
        return fail(f"job {entry.id} " + ("has ended." if over else "does not answer. Is it suspended?"))
    if not found:
        return fail(f"job {entry.id} has no ranks now: it is waiting for nodes.")
    existing = [rank for place in found for rank in place["ranks"]]
    wanted = set(finding.chosen_ranks(values.get("rank"), existing, entry.id))
    say(
        "\n\n".join(_block(place, ranks) for place in found if (ranks := wanted.intersection(place["ranks"])))
    )
    if native and all(frame[1] for place in found for frame in place["frames"]):
        return fail("no native frames: they need py-spy (pip install py-spy) and leave to use ptrace.")
    return 0


def _block(place: dict[str, Any], wanted: set[int]) -> str:
    ranks, frames = sorted(wanted), _frames(place["frames"])
    others = [Companion(*one) for one in place.get("companions", ())]
    others = [one._replace(frames=_frames(one.frames), origin=_frames(one.origin)) for one in others]
    if ranks != place["ranks"]:
        others = [one._replace(pid=0) for one in others]  # they may be another rank's
    clause, stack = stack_groups.describe(stack_groups.Place(ranks, place["state"], frames, others))
    return f"{stack_groups.heading(ranks, clause)}\n{stack}".rstrip()


def _frames(rows: Any) -> list[Frame]:
    return [Frame(*row) for row in rows or ()]


def _of_batch(job: FoundJob, values: dict[str, Any]) -> int:
    if not (state := batch.state_of_one(job)):
        return fail(f"job {job.name} has ended.")
    words = [
        "stacks",
        *(f"--rank={rank}" for rank in values.get("rank", ())),
        *["--native"] * ("native" in values),
    ]
    if not (answer := batch.run_beside(job, words, _STEP_TIME)):
        return fail(f"job {job.name} has no ranks now. Its state in Slurm is {state}.")
    status, text, complaints = answer
    if text:
        say(text)
    if status:
        print(complaints, file=sys.stderr)
    return status
