"""Writes what is left of a job's output once its ranks are gone, and then its report.

A job whose output was lost has not succeeded, so the outcome is settled only here. A slow reader or disk
is waited for without end, unless a signal or the time limit has hurried the job.
"""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rankrun._driver.context import JobContext
from rankrun._driver.evidence import Blame
from rankrun._driver.shipper import Shipper
from rankrun._driver.spec import Outcome
from rankrun._model.report import Cause

DISK_TIME = 5.0  # that a stalled disk is waited for once the job is to stop
LAST_DISK_TIME = 1.0  # and once it is to be killed


class OutputCloser:
    def __init__(self, context: JobContext, shipper: Shipper) -> None:
        self._shipper = shipper
        self._context, self._console, self._logs = context, context.console, context.logs
        self._disks = (context.logs.disk, context.state_disk)
        self._cut_short = ("timeout", 124)  # the status and exit code, if what is left to write is given up
        self._fetching = self._interrupted = False  # a signal ends the fetching only once that has begun

    def hurry(self, status: str, exit_code: int, seconds: float) -> None:
        """Gives up, from now on, a stalled reader, and a disk that does nothing for so many seconds."""
        self._cut_short = status, exit_code
        if self._fetching and status == "interrupted":
            self._shipper.give_up()
            self._interrupted = True
        self._console.give_up_if_stalled()
        for disk in self._disks:
            disk.give_up_if_stalled(seconds)

    def finish(self, outcome: Outcome, done: Callable[[Outcome], object]) -> None:
        """Calls back with the final outcome, when all is written or given up."""
        self._done, self._fetching, errands = done, True, self._shipper.errands
        outcome = outcome._replace(report=replace(outcome.report, job=self._context.recorder.record()))
        if errands and (hint := errands.hint(" ".join(cause.message for cause in outcome.report.causes))):
            outcome = outcome._replace(text=f"{outcome.text}\n\n{hint}")
        is_read = outcome.report.exit_code != 128 + signal.SIGPIPE and not self._context.spec.is_test
        if outcome.report.findings and is_read:
            self._console.end_lines(words_follow=True)
            for finding in outcome.report.findings:
                self._context.note(finding.message)
        outcome = self._announce(outcome)  # first, since a checkpoint may take long to come
        self._shipper.bring_back(outcome.report.status == "ok", partial(self._fetched, outcome))

    def _fetched(self, outcome: Outcome) -> None:
        self._fetching, errands = False, self._shipper.errands
        outcome = outcome._replace(fetched=errands.arrived if errands else ())
        self._logs.settle()
        self._logs.disk.when_done(lambda: self._console.when_flushed(partial(self._write_report, outcome)))

    def abandon(self) -> None:
        """Closes the logs without the loop, which has ended."""
        self._context.recorder.stop()
        self._logs.settle()
        self._logs.close(ok=False)
        self._logs.disk.close(LAST_DISK_TIME)

    def end_threads(self) -> None:
        self._console.close()
        for disk in self._disks:
            disk.close()

    def _announce(self, outcome: Outcome) -> Outcome:
        text, report = outcome.text, outcome.report
        if text and self._logs.folder and any(rank.log for rank in report.ranks):
            gap = " " if text.endswith(".") else "\n\n"
            text = f"{text}{gap}Logs: {self._logs.folder}"
        self._console.end_lines(words_follow=bool(text))
        # As with any command in a pipeline, a reader that has had enough is not worth a message.
        if text and self._context.spec.prints_failure and report.exit_code != 128 + signal.SIGPIPE:
            self._console.note(text)
        return outcome._replace(text=text)

    def _write_report(self, outcome: Outcome) -> None:
        outcome = self._with_losses(outcome)
        for name, make in self._context.observers.files.items():
            self._logs.add_file(name, make)
        outcome = outcome._replace(report=self._logs.finish(outcome.report, outcome.text))
        self._context.recorder.finish(outcome.report, outcome.text)
        self._logs.disk.when_done(lambda: self._context.state_disk.when_done(partial(self._leave, outcome)))

    def _with_losses(self, outcome: Outcome) -> Outcome:
        console, logs, report = self._console, self._logs, outcome.report
        losses = [f"could not write to standard output ({console.error})."] if console.error else []
        losses += self._shipper.losses
        causes = [Cause([], os.uname().nodename, loss, "", "output") for loss in losses + logs.losses]
        if report.status != "ok":
            return outcome._replace(report=replace(report, causes=report.causes + causes))
        if not (causes or console.given_up or logs.disk.given_up):
            return outcome
        status, exit_code = ("failed", 1) if causes and not self._interrupted else self._cut_short
        report = replace(report, status=status, exit_code=exit_code, causes=causes)
        outcome = outcome._replace(report=report, blames=list(map(Blame, causes)))
        text = outcome.describe(
            self._context.clock.now(), "The ranks succeeded, but their output is not whole."
        )
        return self._announce(outcome._replace(text=text))

    def _leave(self, outcome: Outcome) -> None:
        if self._logs.disk.given_up:
            folder = self._logs.folder or "the log folder"
            self._context.note(f"{folder} does not answer, so the logs are not whole.")

        def end() -> None:
            self._done(outcome._replace(reader_gone=self._console.reader_gone))

        # Posted, so that it follows the notes that the disk's thread has posted.
        self._context.loop.post(partial(self._console.when_flushed, end))
