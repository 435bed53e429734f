"""torch's ProcessContext for rankrun's ranks. Its exceptions name the process that caused the failure."""

import signal
from multiprocessing import connection
from typing import Any

from torch.multiprocessing import ProcessContext, ProcessExitedException, ProcessRaisedException

from rankrun._driver.api import Outcome
from rankrun._model.report import JobFailed
from rankrun.compat._spawn.children import Family


class RankContext(ProcessContext):  # type: ignore[misc]
    def __init__(self, processes: list[Any], family: Family) -> None:
        super().__init__(processes, [None] * len(processes))
        self._family = family

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Waits for one or more of the processes. Returns whether all have ended, or raises."""
        if not self.sentinels:
            return True
        family = self._family
        family.grace, family.is_joined = grace_period, True
        with family.passing_ctrl_c_on():
            ended = [self.sentinels.pop(one) for one in connection.wait(list(self.sentinels), timeout)]
        if self.sentinels and not any(self.processes[index].exitcode for index in ended):
            return False
        outcome = family.job.wait()
        self.sentinels.clear()
        for process in self.processes:
            process.join()
        raise_unless_ok(outcome)
        return True


def raise_unless_ok(outcome: Outcome) -> None:
    report = outcome.report
    if report.status == "ok":
        return
    blamed = [rank for cause in report.causes[:1] for rank in cause.ranks]
    index = blamed[0] if blamed else next((rank.rank for rank in report.ranks if rank.exit_code != 0), 0)
    rank, kind = report.ranks[index], report.causes[0].kind if blamed else "signal"
    # Programs match the text, so it has torch's form, and the report comes as its cause.
    if kind not in ("exit", "signal") or not (rank.signal or rank.exit_code):
        first = f"\n\n-- Process {index} terminated with the following error:"
        told = report.causes[0].traceback if kind == "exception" else outcome.text
        error = ProcessRaisedException(f"{first}\n{told}", index, rank.pid)
    else:
        name = _name_of(rank.signal) if rank.signal else None
        code = -rank.signal if rank.signal else rank.exit_code
        first = f"process {index} terminated with " + (f"signal {name}" if name else f"exit code {code}")
        error = ProcessExitedException(first, index, rank.pid, code, name)
    raise error from JobFailed(report, outcome.text)


def _name_of(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"<Unknown signal {number}>")
