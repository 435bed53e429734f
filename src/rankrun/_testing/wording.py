"""Words what both front ends add to a test's leading failure: whose it is, and what the other ranks did."""

import re
from dataclasses import replace
from typing import NamedTuple

from rankrun._model.stack_groups import name_ranks
from rankrun._testing.protocol import CALL, EXPECTED, FAILED, LOST, TEARDOWN
from rankrun._testing.results import OrderResult, StepResult, StepResults

_MOST_IN_FULL = 3
# The frames of pytest and pluggy, written out or folded, which would bury the test's own.
_RUNNER_FRAMES = re.compile(
    r'^  (File ".*/(_pytest|pluggy)/.*\n(    .*\n)*|\[\d+ frames? in (pluggy|pytest)(, pytest)?\]\n)',
    re.MULTILINE,
)


class StepFailure(NamedTuple):
    """A step that did not pass, in its front end's words."""

    step: StepResult
    summary: str  # the same for ranks that failed alike
    text: str


def notes_on(failures: list[StepFailure], results: StepResults) -> list[tuple[str, str]]:
    """Returns titles and texts, of which the first tells whose failure leads."""
    lead = failures[0].step
    groups: dict[str, list[StepFailure]] = {}
    for failure in failures:
        if failure.step.kind in (FAILED, EXPECTED) or failure.step is lead:
            groups.setdefault(failure.summary, []).append(failure)
    first, *others = groups.values()
    notes = [(f"this failure is from {_named(first)} of {results.size}", _of_the_rest(failures, results))]
    for index, group in enumerate(others):
        title = f"{_named(group)} {'then' if group[0].step.late else 'also'} failed"
        notes.append((title, group[0].text if index < _MOST_IN_FULL else group[0].summary))
    return notes


def accident_text(result: OrderResult) -> str:
    """Returns the job's own failure report, with the times of the test's clock."""
    assert result.accident is not None
    report = result.accident.report
    if not result.begun:
        return result.accident.text.strip()
    timed_out = report.status == "timeout"
    seconds = result.limit if timed_out else result.seconds
    cure = "If the test needs longer, give ranks() a timeout." if timed_out else ""
    blames = [
        blame._replace(cause=replace(blame.cause, traceback=_RUNNER_FRAMES.sub("", blame.cause.traceback)))
        for blame in result.accident.blames
    ]
    return result.accident._replace(blames=blames).describe(seconds, cure, "the test").strip()


def _named(group: list[StepFailure]) -> str:
    return name_ranks(failure.step.rank for failure in group)


def _of_the_rest(failures: list[StepFailure], results: StepResults) -> str:
    """Says what became of the ranks that did not fail by themselves."""
    lead = failures[0].step
    rest = set(range(results.size)) - {it.step.rank for it in failures if it.step.kind in (FAILED, EXPECTED)}
    lost = rest & {step.rank for step in results.all if step.kind == LOST and step.phase != TEARDOWN}
    finished = rest & {step.rank for step in results.of(CALL)} - lost
    if lead.kind == LOST:
        why = f"{name_ranks(finished)} had finished the test" if finished else "no rank shows why"
        return f"It lost its connection or waited in vain: {why}. Do all ranks call the same collectives?"
    stopped = rest - {step.rank for step in results.all if step.phase == TEARDOWN} - lost - finished
    fates = (
        (lost, "then lost the connection"),
        (finished, "got through the test"),
        (stopped, "had to be stopped"),
    )
    said = [f"{name_ranks(ranks)} {fate}" for ranks, fate in fates if ranks and lead.phase != TEARDOWN]
    return f"{'; '.join(said).capitalize()}." if said else ""
