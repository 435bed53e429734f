"""Reads the words of each command, and runs it here or where its job is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.live import listing, logs, outcomes, remote, stacks, stopping
from rankrun._cli.live.printing import fail
from rankrun._cli.syntax import BadValue, Flag, Syntax, help_rows

_RANK = Flag("--rank", "N", "only this rank; repeatable", int, repeats=True)
_JOB = "JOB is its id, the start or the end of that, or its rankrun's pid. A task of an array is 123_4."

# Runs the command with these words from the host of --on. What the user is to see or keep is made here.
_OnHost = Callable[[list[str]], int]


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


def top(words: list[str], on_host: _OnHost | None = None) -> int:
    from rankrun._cli.live.top import feed, screen

    summary = "Show a live table of a running job's ranks, until q. Without a terminal, print it once."
    flags = [Flag("--feed")]  # for rankrun itself, where the job is
    if _split("top", words, flags)[0]:
        return on_host(words) if on_host else _run("top", words, feed.show, summary, *flags)
    return screen.watch(partial(top, ["--feed", *words], on_host))


def report(words: list[str], on_host: _OnHost | None = None) -> int:
    summary = "Print how a job ended: by default the last. It exits with 1 if there is no report yet."
    summary += "\nThe path of a log folder or of a report.json may stand for JOB."
    flags = [
        Flag("--json", "", "print its report.json"),
        Flag("--html", "FILE", "write a page with its verdict and charts; - is standard output", _file),
        Flag("--trace", "FILE", "write its course as a Chrome trace, for Perfetto", _file),
    ]
    values, jobs = _split("report", words, flags)
    if len(forms := [flag for flag in flags if flag.key in values]) > 1:
        raise UsageError(f"{forms[0].name} and {forms[1].name} exclude each other. Run report once for each.")
    if not forms or not forms[0].metavar or values.get("help"):
        return on_host(words) if on_host else _run("report", words, outcomes.show, summary, *flags)
    from rankrun._cli.page import export

    if (path := values[kind := forms[0].key]) != "-":
        return export.save(kind, path, partial(report, [f"--{kind}=-", "--", *jobs], on_host))
    return on_host(words) if on_host else _run("report", words, export.show, summary, *flags)


def _file(word: str) -> str:
    if not word or word.startswith("--"):
        raise BadValue("the name of a file to write")
    return word


def stop(words: list[str]) -> int:
    summary = "Stop a job as SIGTERM would, and wait until its ranks are gone."
    return _run("stop", words, stopping.stop, summary, Flag("--force", "", "kill at once, with no grace"))


def _split(name: str, words: list[str], flags: Sequence[Flag]) -> tuple[dict[str, Any], list[str]]:
    return Syntax(f"rankrun {name}", abbreviated=flags, runs_program=False).split(words)


def _run(
    name: str, words: list[str], act: Callable[[str | None, dict[str, Any]], int], summary: str, *flags: Flag
) -> int:
    """Reads the words, and calls `act` with the job that they name, if any, and the flags' values."""
    values, jobs = _split(name, words, flags)
    if values.get("help"):
        rows = help_rows(flags)
        print(f"usage: rankrun {name}{rows and ' [options]'} [JOB]\n\n{summary}\n{_JOB}")
        print(rows and f"\noptions:\n{rows}\n", end="")
        return 0
    if len(jobs) > 1:
        raise UsageError(f"{name} takes one job, so leave out {jobs[1]!r}. See rankrun {name} --help.")
    given = jobs[0] if jobs else None
    try:
        if not (found := remote.meant_by(given, name)):
            return act(given, values)
        if remote.is_kept(found[0]) and values.keys().isdisjoint(("rank", "merge")):
            if values.keys() & {"html", "trace"} and remote.gives(*found, name, values):
                return 0
            return act(found[1], values)
        return remote.forward(*found, name, values)
    except BrokenPipeError:
        raise
    except OSError as error:
        return fail(f"{error.filename or name}: {error.strerror}")
