"""Words the top of the page: how the job ended, its causes with their tracebacks, and its findings."""

import re
import time
from dataclasses import replace
from itertools import groupby

from rankrun._base.text import duration, shorten
from rankrun._cli.page.course import JobCourse, verb, who
from rankrun._cli.page.markup import Content, Markup, tag
from rankrun._model import stacks
from rankrun._model.report import Cause, Finding
from rankrun._model.stack_groups import name_ranks

_OPEN_CAUSES, _LISTED_CAUSES = 3, 20
_LONGEST = 20_000  # characters of one message or traceback
_FRAME = re.compile(r'(  File "(.*)", line \d+.*\n(?:    .*\n)*)|.*\n')
_FINDINGS = {
    "straggler": "Straggler",
    "input_bound": "Waiting for data",
    "memory_growth": "Memory grows",
    "replicas_differ": "Replicas differ",
    "same_data": "Same data on several ranks",
    "same_order": "Same order in each epoch",
    "non_finite": "Not finite",
    "injected": "Injected fault",
}


def headline(course: JobCourse) -> str:
    report = course.report
    more = [_count(len(report.attempts), "restart"), _count(len(report.findings), "finding")]
    besides = " and ".join(one for one in more if not one.startswith("0"))
    when = f"{'in' if report.status == 'ok' else 'after'} {duration(course.seconds)}"
    return f"The job {verb(report.status)} {when}" + (f", with {besides}" if besides else "")


def verdict(course: JobCourse) -> Markup:
    report, job = course.report, course.job
    mood = "bad" if report.status != "ok" else "mixed" if report.findings or report.attempts else "good"
    causes = [
        _cause("Also" if index else "Root cause", one)
        for index, one in enumerate(report.causes[:_LISTED_CAUSES])
    ]
    if more := causes[_OPEN_CAUSES:]:
        title = _count(len(report.causes) - _OPEN_CAUSES, "more cause")
        rest = tag("p.note", "report.json has the rest.") if len(report.causes) > _LISTED_CAUSES else None
        causes[_OPEN_CAUSES:] = [tag("details", tag("summary", title), more, rest)]
    if course.text and report.status != "ok":  # it has advice, and what became of the other ranks
        told = tag("pre", _bounded(course.text))
        causes.append(tag("details", tag("summary", "As the terminal showed it"), told) if causes else told)
    return tag(
        "header",
        tag("p.eyebrow", f"rankrun job {course.name}"),
        tag("h1", tag(f"i.status.{mood}", {"bad": "✕", "mixed": "!", "good": "✓"}[mood]), headline(course)),
        tag("p.command", shorten(job.command, 2000)) if job else None,
        tag(
            "dl.facts",
            (
                tag("div", tag("dt", name), tag("dd", value))
                for name, value in _facts(course).items()
                if value
            ),
        ),
        causes or _last_restart(course),
        map(_finding, report.findings),
    )


def _facts(course: JobCourse) -> dict[str, str | None]:
    job, ranks, facts = course.job, course.report.ranks, dict[str, str | None]()
    if hosts := list(dict.fromkeys(rank.host for rank in ranks)):
        facts["Ranks"] = f"{len(ranks):,} on {hosts[0] if len(hosts) == 1 else _count(len(hosts), 'host')}"
    steps = [max(known) for known in course.columns("step", course.ranks) if known]
    if steps and steps[-1]:
        facts["Steps"] = f"{steps[-1]:,.0f}" + " in the last attempt" * bool(course.report.attempts)
    facts["Exit status"] = str(course.report.exit_code)
    if job:
        facts["Started"] = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(job.started))
        facts["Commit"] = job.commit and job.commit[:10] + ", with changes" * bool(job.dirty)
        facts |= {"Python": job.python, "torch": job.torch, "rankrun": job.rankrun}
    return facts


def _last_restart(course: JobCourse) -> list[Markup]:
    """Says what a job that ended well has overcome."""
    return [
        _cause(f"Attempt {one.number} {verb(one.report.status)}", replace(cause, traceback=""))
        for one in course.attempts[-2:-1]
        for cause in one.report.causes[:1]
    ]


def _cause(title: str, cause: Cause) -> Markup:
    first, _, rest = cause.message.partition("\n")
    return tag(
        "article.cause",
        tag("h3", title, tag("small", who(cause))),
        tag("p.message", shorten(first.removeprefix("was "), 600)),
        tag("p.more", _bounded(rest)) if rest.strip() and rest.strip() not in cause.traceback else None,
        traceback(cause.traceback),
    )


def traceback(text: str) -> Markup | None:
    """Folds each run of library frames but for its last, so that the program's own stand out."""
    if not text.strip():
        return None
    parts: list[Content] = []
    pieces = _FRAME.finditer(_bounded(text).rstrip() + "\n")
    for is_library, found in groupby(pieces, lambda one: bool(one[1]) and stacks.is_library(one[2])):
        run = [one[0] for one in found]
        if is_library and len(run) > 2:
            parts.append(tag("details", tag("summary", f"{len(run) - 1} library frames"), run[:-1]))
            del run[:-1]
        parts.append(tag("span.library", run) if is_library else run)
    return tag("div.pre", parts)


def _finding(finding: Finding) -> Markup:
    step = None if finding.step is None else f"step {finding.step:,}"
    where = filter(None, [finding.ranks and name_ranks(finding.ranks), finding.where, step])
    message = re.sub(r"^[a-z]+ ", lambda word: word[0].capitalize(), finding.message)  # but no name of code
    title = _FINDINGS.get(finding.kind, finding.kind)
    return tag(
        "article.finding",
        tag("h3", title, tag("small", " · ".join(map(str, where)))),
        tag("p.more", message),
    )


def _bounded(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n[report.json has the rest]\n{text[-half:]}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
