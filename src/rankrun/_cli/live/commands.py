"""Reads the words of each command, and runs it here or where its job is."""

from collections.abc import Callable
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.live import listing, logs, outcomes, remote, stacks, stopping
from rankrun._cli.live.printing import fail
from rankrun._cli.syntax import Flag, Syntax, help_rows

_RANK = Flag("--rank", "N", "only this rank; repeatable", int, repeats=True)
_JOB = "JOB is its id, the start or the end of that, or its rankrun's pid. A task of an array is 123_4."


def ps(words: list[str]) -> int:
    summary = "List your running jobs, and each rank's host, pid, state, CPU and memory."
    as_json = Flag("--json", "", "print a list with an object for each job")
    finished = Flag("--all", "", "add the jobs that have ended, newest first", short="-a")
    return _run("ps", words, listing.show, summary, finished, as_json)


def show_stacks(words: list[str]) -> int:
    summary = "Show where the ranks of a running job are. Ranks at one place are shown once."
    native = Flag("--native", "", "add native frames; py-spy pauses each rank")
    return _run("stacks", words, stacks.show, summary, _RANK, native)


def show_logs(words: list[str]) -> int:
    summary = "Print the output of a job: by default the running one, or else the last."
    follow = Flag("--follow", "", "go on printing until the job ends", short="-f")
    merge = Flag("--merge", "", "put all ranks' lines in the order of their arrival, with the time")
    return _run("logs", words, logs.show, summary, _RANK, follow, merge)


def report(words: list[str]) -> int:
    summary = "Print how a job ended: by default the last. It exits with 1 if there is no report yet."
    summary += "\nThe path of a log folder or of a report.json may stand for JOB."
    return _run("report", words, outcomes.show, summary, Flag("--json", "", "print its report.json"))


def stop(words: list[str]) -> int:
    summary = "Stop a job as SIGTERM would, and wait until its ranks are gone."
    return _run("stop", words, stopping.stop, summary, Flag("--force", "", "kill at once, with no grace"))


def _run(
    name: str, words: list[str], act: Callable[[str | None, dict[str, Any]], int], summary: str, *flags: Flag
) -> int:
    """Reads the words, and calls `act` with the job that they name, if any, and the flags' values."""
    values, jobs = Syntax(f"rankrun {name}", abbreviated=flags, runs_program=False).split(words)
    if values.get("help"):
        print(f"usage: rankrun {name} [options] [JOB]\n\n{summary}\n{_JOB}\n\noptions:\n{help_rows(flags)}")
        return 0
    if len(jobs) > 1:
        raise UsageError(f"{name} takes one job, so leave out {jobs[1]!r}. See rankrun {name} --help.")
    given = jobs[0] if jobs else None
    try:
        if not (found := remote.meant_by(given, name)):
            return act(given, values)
        if remote.is_kept(found[0]) and values.keys().isdisjoint(("rank", "merge")):
            return act(found[1], values)
        return remote.forward(*found, name, values)
    except BrokenPipeError:
        raise
    except OSError as error:
        return fail(f"{error.filename or name}: {error.strerror}")
