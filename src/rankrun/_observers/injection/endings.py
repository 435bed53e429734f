"""Keeps which faults have fired and how far each rank has come, and works that into the first attempt's end.

The verdict finds the cause of an injected failure as it finds any other. This changes only its words.
"""

import os
import signal
from dataclasses import replace

from rankrun._driver.evidence import Blame
from rankrun._driver.observing import JobView
from rankrun._driver.verdict import Ending
from rankrun._model import stacks
from rankrun._model.faults import COLLECTIVE, FIRED, HANG, KILL, PREEMPT, STEP, UNFIRED, Fault
from rankrun._model.report import Cause, Finding
from rankrun._observers.injection.messages import AtFault, Passing

_WHAT_COUNTS = {
    STEP: "A step is a call of a torch.optim optimizer. Without one, give collective=N.",
    COLLECTIVE: "A collective is an operation of one of torch.distributed's process groups.",
}


class FaultRecord:
    def __init__(self, job: JobView, faults: list[Fault]) -> None:
        self._job, self.faults = job, faults
        self._by_place = {(fault.rank, *fault.milestone): fault for fault in faults}
        self._fired: dict[Fault, AtFault] = {}
        self._latest: dict[tuple[int, str], int] = {}  # by rank and unit
        self._is_over = False  # the first attempt

    def note_progress(self, news: Passing | AtFault) -> None:
        self._latest[news.rank, news.unit] = news.number

    def fire(self, arrival: AtFault) -> Fault | None:
        """Returns the rank's fault, if it has one here. A wrapper's second Python finds that spent."""
        fault, job = self._by_place.get((arrival.rank, arrival.unit, arrival.number)), self._job
        if not fault or fault in self._fired:
            return None
        self._fired[fault] = arrival
        own = [frame for frame in arrival.frames if not stacks.is_library(frame.file)]
        where = f"{own[-1].file}:{own[-1].line}" if own else None
        message = f"injected {fault}" + (f" at {where}" if where else "")
        step = fault.number if fault.unit == STEP else None
        job.find(fault, Finding(FIRED, [fault.rank], message, where, step), quietly=True)
        if fault.kind == HANG and not (job.options.hang_timeout or job.options.timeout):
            job.note(f"{message}. With no --hang-timeout, only a group's own time-out will end the job")
        return fault

    def without_a_rank(self) -> list[Blame]:
        return [self._unfired(fault) for fault in self.faults if fault.rank not in self._job.ranks]

    def revise(self, ending: Ending) -> Ending:
        """Takes back the guesses at who may have sent a SIGKILL."""
        kills = {fault.rank: fault for fault in self._fired if fault.kind == KILL and not self._is_over}
        blames = []
        for blame in ending.blames:
            cause = blame.cause
            killed = [rank for rank in cause.ranks if rank in kills and cause.kind == "signal"]
            blames += [self._killed(kills[rank]) for rank in killed]
            if (rest := [rank for rank in cause.ranks if rank not in killed]) or not killed:
                blames.append(Blame(replace(cause, ranks=rest)) if killed else blame)
        return ending._replace(blames=blames)

    def settle(self, ending: Ending) -> Ending:
        """Names the faults that no cause names, and lets no job pass that has missed one."""
        was_over, self._is_over = self._is_over, True
        if was_over or any(cause.kind in ("start", UNFIRED) for cause in ending.causes):
            return ending
        remarks = [ending.remark]
        said = {word for cause in ending.causes for word in cause.message.split()}
        if unnamed := [str(fault) for fault in self._fired if str(fault) not in said]:
            remarks.append(f"rankrun had injected {' and '.join(unnamed)}.")
        if unfired := [fault for fault in self.faults if fault not in self._fired]:
            self._job.forbid_restarts()
            if self._would_pass(ending):
                ending = Ending("error", 125, [])
            if ending.status == "interrupted":
                remarks.append(f"{' and '.join(map(str, unfired))} had not fired.")
            else:
                ending = ending._replace(blames=[*ending.blames, *map(self._unfired, unfired)])
            if self._job.options.max_restarts and ending.status != "interrupted":
                remarks.append("No restart follows, since faults fire only in the first attempt.")
        return ending._replace(remark=" ".join(filter(None, remarks)))

    def _would_pass(self, ending: Ending) -> bool:
        """An injected preemption is a good end too, and `submit` requeues a job after its warning."""
        if ending.status != "interrupted":
            return ending.status == "ok"
        is_requeued = self._job.options.submitted and ending.exit_code == 128 + signal.SIGUSR1
        return is_requeued or any(fault.kind == PREEMPT for fault in self._fired)

    def _killed(self, fault: Fault) -> Blame:
        message, stack = f"was killed by SIGKILL, injected as {fault}", self._fired[fault].frames
        host = self._job.ranks[fault.rank].host
        return Blame(Cause([fault.rank], host, message, stacks.format_frames(stack), "signal"))

    def _unfired(self, fault: Fault) -> Blame:
        ranks, so = self._job.ranks, f"so {fault} never fired"
        if fault.rank not in ranks:
            why = f"started a job whose last rank is {len(ranks) - 1}, {so}"
            return Blame(Cause([], os.uname().nodename, why, "", UNFIRED))
        latest = self._latest.get((fault.rank, fault.unit))
        if latest is None:
            message = f"began no {fault.unit}, {so}\n{_WHAT_COUNTS[fault.unit]}"
        else:
            message = f"came only as far as {fault.unit} {latest}, {so}"
        return Blame(Cause([fault.rank], ranks[fault.rank].host, message, "", UNFIRED))
