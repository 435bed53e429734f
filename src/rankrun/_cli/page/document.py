"""Puts the page together."""

from collections.abc import Callable

from rankrun._base.text import shorten
from rankrun._cli.page import charts, lanes, tables, verdict
from rankrun._cli.page.course import JobCourse
from rankrun._cli.page.markup import Markup, section, tag
from rankrun._cli.page.style import STYLE
from rankrun._model.report import RankReport

# No script, and nothing from anywhere: a second guard, should any text ever be taken for markup.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_LOG_LINES, _LOG_WIDTH = 40, 500
_SHORT = 3.0  # seconds

_LogReader = Callable[[RankReport, bool], str]  # it is told whether the attempt is an earlier one


def page(course: JobCourse, end_of_log: _LogReader) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verdict.headline(course)} · rankrun {course.name}"),
        tag("style", Markup(STYLE)),
    ]
    body = [
        verdict.verdict(course),
        lanes.timeline(course, why_unsampled(course)),
        charts.charts(course),
        tables.hottest_lines(course),
        tables.attempts(course),
        _log(course, end_of_log),
    ]
    return (
        f"<!doctype html>\n{tag('html', tag('head', head), tag('body', tag('main', body)), lang='en').html}\n"
    )


def why_unsampled(course: JobCourse) -> str:
    if course.times:
        return "No rank's program was sampled, so there are no waits, steps or lines. Was it Python?"
    if not course.job:
        why = "the rankrun that ran this job took no samples yet"
    elif course.seconds < _SHORT:
        why = "the job was too short to be sampled"
    else:
        why = "the job ran with --no-insight, its ranks ended at once, or its timeline.json is not here"
    return f"There are no waits, step times, memory or hottest lines, since {why}."


def _log(course: JobCourse, end_of_log: _LogReader) -> Markup | None:
    """Shows the log of the last cause's rank, else that of a rank that stands out, else the first rank's."""
    last = course.attempts[-1]
    blamed = [
        (one, rank)
        for one in reversed(course.attempts)
        for cause in one.report.causes[:1]
        for rank in cause.ranks[:1]
    ]
    for attempt, number in [
        *blamed[:1],
        *((last, rank) for rank in [*(group[0] for group in course.notable()), 0]),
    ]:
        rank = next((one for one in attempt.report.ranks if one.rank == number), None)
        if rank and (text := end_of_log(rank, attempt is not last).rstrip()):
            # Of a progress bar, a terminal would show only the last state.
            lines = [shorten(line.rstrip("\r").rpartition("\r")[2], _LOG_WIDTH) for line in text.split("\n")]
            title = f"The end of rank {number}'s log" + f", in attempt {attempt.number}" * (
                len(course.attempts) > 1
            )
            return section(title, "", tag("pre.log", "\n".join(lines[-_LOG_LINES:])))
    return None
