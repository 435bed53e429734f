"""Takes a job's output and report on the driver's thread, and queues the writing for the disk's thread."""

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from rankrun._base.errors import UsageError
from rankrun._driver.output.disk import Disk
from rankrun._driver.output.folder import LogFolder, role_of
from rankrun._driver.output.line_times import LineTimes
from rankrun._model.report import RankReport, Report, report_json
from rankrun._records import pruning
from rankrun._records.ledger import REPORT, TOUCH_TIME, Author, Ledger
from rankrun._records.state import state_folder
from rankrun._wire.loop import Callback, Loop, Timer


def _is_submitted(folder: str) -> bool:
    """Tells whether submit chose this folder, and not the user."""
    with contextlib.suppress(OSError):
        return folder.startswith(os.path.join(state_folder("submitted"), ""))
    return False


def _prune() -> None:
    with contextlib.suppress(OSError):
        pruning.prune_jobs(state_folder("jobs"))


class Logs:
    """Keeps one job's logs and report. Until `open` it keeps nothing.

    The calls come in this order: `open`; for each attempt `begin`, `write` and, before a restart, `retire`;
    then `settle` and `finish`.
    """

    def __init__(self, loop: Loop, note: Callable[[str], object]) -> None:
        self.disk = Disk(loop)
        self.refusal: UsageError | None = None  # why it could not be opened
        self.losses: list[str] = []  # output that the user asked for in a file, and that is not there
        self.at_end: list[Callback] = []  # called on the driver's thread, after the last output
        self._loop, self._note = loop, note
        self._folder: LogFolder | None = None
        self._times = LineTimes(
            loop, lambda lines: self._in_folder(partial(LogFolder.add_times, lines=lines))
        )
        self._whole: set[int] = set()
        self._all_whole = False
        self._timer: Timer | None = None
        self._closed = False

    @property
    def folder(self) -> str | None:
        return self._folder.path if self._folder else None

    @property
    def mark(self) -> str | None:
        """Names a file by which another machine can tell that it sees this folder, until the job ends."""
        return self._folder.mark if self._folder else None

    def open(self, given: str | None, run_id: str, *, meeting: str, follows: bool) -> None:
        """Opens the `given` folder, or else one of rankrun's own.

        Nodes with the same `meeting` may share a folder, which the one that does not follow rotates.
        """
        if given != os.devnull:
            ledger = Ledger(
                os.path.abspath(given) if given else "", run_id, "following" if follows else "leading"
            )
            self.disk.do(partial(self._open, given, ledger, Author.here(meeting)))
            # The job's start waits for the folder. Pruning comes after that, while the ranks start.
            self.disk.when_done(partial(self.disk.do, _prune))
            self._timer = self._loop.later(TOUCH_TIME, self._touch)

    def say(self, text: str) -> None:
        """Shows a note on the console. Any thread may call it."""
        self._loop.post(partial(self._note, f"rankrun: {text}"))

    def lose(self, path: str, error: OSError) -> None:
        """Notes that a file that the user asked for could not be written, which fails the job."""
        self.losses.append(f"could not write {path} ({error.strerror}).")
        self.say(f"cannot write {path} ({error.strerror}). The job goes on, but will count as failed.")

    def path(self, rank: int, attempt: int | None = None) -> str | None:
        """Says where a log is, or where `retire` puts it. `finish` corrects a name that proves taken."""
        if self._folder is None:
            return None
        role = role_of(rank, attempt)
        return os.path.join(self._folder.path, self._folder.names.get(role, role))

    def begin(self, attempt: int, ranks: Collection[int]) -> None:
        self._times.begin(attempt)
        if self._folder:
            self.disk.do(partial(self._folder.begin, ranks))

    def keep_whole(self, rank: int | None = None) -> None:
        """Never cuts this rank's log, or any rank's, since the console does not show all of it."""
        if rank is None:
            self._all_whole = True
        else:
            self._whole.add(rank)

    def write(self, rank: int, data: bytes) -> None:
        if self._folder and data:
            self.disk.feed(self._write, rank, data)
            self._times.add(rank, data)

    def retire(self, attempt: int, ranks: Collection[int]) -> None:
        """Moves the logs aside, to make room for the next attempt's."""
        if self._folder:
            self.disk.do(partial(self._folder.retire, attempt, ranks))

    def hand_over(self, ranks: Collection[int]) -> None:
        """Lets go of these logs. Once the disk is done, another process may add to what `path` names."""
        self._in_folder(partial(LogFolder.hand_over, ranks=ranks))

    def settle(self) -> None:
        """Records the logs as complete, since no more output will come."""
        while self.at_end:
            self.at_end.pop()()
        self._times.flush()
        self._in_folder(LogFolder.settle)

    def add_file(self, role: str, make: Callable[[], bytes]) -> None:
        self._in_folder(lambda folder: folder.add_file(role, make()))

    def finish(self, report: Report, text: str) -> Report:
        """Writes the report and its text, and returns it with the logs' true paths. It follows `settle`."""

        def placed(ranks: list[RankReport], attempt: int | None) -> list[RankReport]:
            paths = [rank.log and self.path(rank.rank, attempt) for rank in ranks]
            return [
                one if one.log == log else replace(one, log=log)
                for one, log in zip(ranks, paths, strict=True)
            ]

        attempts = [replace(one, ranks=placed(one.ranks, n)) for n, one in enumerate(report.attempts)]
        report = replace(report, ranks=placed(report.ranks, None), attempts=attempts)
        if self._folder:
            stored = report_json(report, text)
            self.disk.do(partial(self._folder.add_file, REPORT, f"{stored}\n".encode()))
        self.close(ok=report.status == "ok")
        return report

    def close(self, *, ok: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            self._closed = True
            self._in_folder(partial(LogFolder.close, ok=ok))

    def _open(self, given: str | None, ledger: Ledger, author: Author) -> None:
        if given:
            try:
                private = bool(author.batch) and _is_submitted(ledger.folder)
                self._folder = LogFolder.claim(ledger, author, private=private, say=self.say)
            except OSError as error:
                why = f"cannot write logs in {given} ({error.strerror}). Give --log-dir a writable folder."
                self.refusal = UsageError(why)
                return
        with contextlib.suppress(OSError):  # the job matters more than a place for its logs
            entry = os.path.join(state_folder("jobs"), ledger.run_id)
            if self._folder:
                os.symlink(self._folder.path, entry)
            else:
                os.mkdir(entry, 0o700)
                self._folder = LogFolder(ledger._replace(folder=entry), author, private=True, say=self.say)

    def _in_folder(self, action: Callable[[LogFolder], object]) -> None:
        """Queues an action on the folder, which the disk's thread may not have opened yet."""
        self.disk.do(lambda: self._folder and action(self._folder))

    def _write(self, rank: int, data: bytes) -> None:
        assert self._folder
        self._folder.write(rank, data, whole=self._all_whole or rank in self._whole)

    def _touch(self) -> None:
        """Shows other machines that the job still runs."""
        self._in_folder(LogFolder.touch)
        self._timer = self._loop.later(TOUCH_TIME, self._touch)
