"""Decides what comes of the first run of a test with `inject=`. No I/O.

    in that run                                                  the test
    a fault did not fire                                         fails, unless it was skipped
    a rank failed by itself                                      has that result
    a fault ended it: kill, hang, preempt, or a raise not caught runs again, with no fault
    anything else: it went on to its own end                     has that result

A second run could hide a failure, so there is one only where a real job would need a restart.
"""

from collections.abc import Sequence

from rankrun._model.faults import FIRED, HANG, KILL, PREEMPT, faults_of
from rankrun._testing.protocol import FAILED, TEARDOWN
from rankrun._testing.results import OrderResult

_DIVIDER = "--- the injected fault ended the test, which runs again ---\n"


def needs_second_run(first: OrderResult, inject: Sequence[str]) -> bool:
    steps, report = first.steps, first.report
    if not report or first.refusal or first.unfired or all(one.kind != FIRED for one in report.findings):
        return False
    failed = (step for step in steps.all if step.kind == FAILED and step.phase != TEARDOWN and not step.late)
    if any(step.rank not in steps.injected for step in failed):
        return False
    kinds = {fault.kind for fault in faults_of(inject)}
    if report.status == "interrupted":  # by the user, unless that is the fault
        return PREEMPT in kinds
    return bool(steps.injected or kinds & {KILL, HANG})


def after(first: OrderResult, second: OrderResult) -> OrderResult:
    """Returns the second run's result, with the first's output and warnings ahead of its own."""
    earlier = {key: text.removesuffix("\n") + f"\n{_DIVIDER}" for key, text in first.output.items()}
    keys = sorted({*earlier, *second.output})
    second.output = {key: earlier.get(key, "") + second.output.get(key, "") for key in keys}
    second.warnings[:0] = first.warnings
    second.start_up += first.start_up + first.seconds
    return second
