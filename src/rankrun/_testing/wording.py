"""What is said of the ranks beside a test's leading failure."""

import re
from dataclasses import replace
from typing import NamedTuple

from rankrun._model.stack_groups import name_ranks
from rankrun._testing.round import Round
from rankrun._testing.tally import CALL, EXPECTED, FAILED, LOST, TEARDOWN, Step, Tally

_MOST_IN_FULL = 3
# pytest's own, written out or folded.
_RUNNER_FRAMES = re.compile(
    r'^  (File ".*/(_pytest|pluggy)/.*\n(    .*\n)*|\[\d+ frames? in (pluggy|pytest)(, pytest)?\]\n)',
    re.MULTILINE,
)


class Failure(NamedTuple):
    step: Step
    summary: str  # the same for ranks that failed alike
    text: str


def notes_on(failures: list[Failure], tally: Tally) -> list[tuple[str, str]]:
    """Titles and texts, of which the first tells whose failure leads."""
    lead = failures[0].step
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        if failure.step.kind in (FAILED, EXPECTED) or failure.step is lead:
            groups.setdefault(failure.summary, []).append(failure)
    first, *others = groups.values()
    notes = [(f"this failure is from {_named(first)} of {tally.size}", _of_the_rest(failures, tally))]
    for index, group in enumerate(others):
        title = f"{_named(group)} {'then' if group[0].step.late else 'also'} failed"
        notes.append((title, group[0].text if index < _MOST_IN_FULL else group[0].summary))
    return notes


def accident_text(round_: Round) -> str:
    """The job's own report, by the test's clock."""
    assert round_.accident is not None
    report = round_.accident.report
    if not round_.begun:
        return round_.accident.text.strip()
    timed_out = report.status == "timeout"
    seconds = round_.limit if timed_out else round_.seconds
    cure = "If the test needs longer, give ranks() a timeout." if timed_out else ""
    blames = [
        blame._replace(cause=replace(blame.cause, traceback=_RUNNER_FRAMES.sub("", blame.cause.traceback)))
        for blame in round_.accident.blames
    ]
    return round_.accident._replace(blames=blames).describe(seconds, cure, "the test").strip()


def _named(group: list[Failure]) -> str:
    return name_ranks(failure.step.rank for failure in group)


def _of_the_rest(failures: list[Failure], tally: Tally) -> str:
    lead = failures[0].step
    rest = set(range(tally.size)) - {it.step.rank for it in failures if it.step.kind in (FAILED, EXPECTED)}
    lost = rest & {step.rank for step in tally.steps if step.kind == LOST and step.phase != TEARDOWN}
    finished = rest & {step.rank for step in tally.of(CALL)} - lost
    if lead.kind == LOST:
        why = f"{name_ranks(finished)} had finished the test" if finished else "no rank shows why"
        return f"It lost its connection or waited in vain: {why}. Do all ranks call the same collectives?"
    stopped = rest - {step.rank for step in tally.steps if step.phase == TEARDOWN} - lost - finished
    fates = (
        (lost, "then lost the connection"),
        (finished, "got through the test"),
        (stopped, "had to be stopped"),
    )
    said = [f"{name_ranks(ranks)} {fate}" for ranks, fate in fates if ranks and lead.phase != TEARDOWN]
    return f"{'; '.join(said).capitalize()}." if said else ""
