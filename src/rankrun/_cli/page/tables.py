"""Makes the page's tables: the hottest lines, and how each attempt ended."""

from collections.abc import Iterable

from rankrun._base.text import duration, shorten
from rankrun._cli.page.axes import share
from rankrun._cli.page.course import JobCourse, PlacedAttempt, verb, who
from rankrun._cli.page.markup import Content, Markup, section, tag
from rankrun._cli.page.verdict import traceback
from rankrun._model.stack_groups import name_ranks
from rankrun._model.timeline import HotLine

_HOTTEST, _HOTTEST_ON_ONE = 10, 4
_MOST_ATTEMPTS, _MOST_ENDINGS = 20, 5
_DOING = {"running": "working", "loading": "in a DataLoader", "waiting": "waiting"}


def hottest_lines(course: JobCourse) -> Markup | None:
    if not (total := sum(line["seconds"] for line in course.lines)):
        return None
    # Among a thousand ranks, the line that holds all of them up has little of the sum.
    on_one = sorted(course.lines, key=lambda line: -line["most"])[:_HOTTEST_ON_ONE]
    found = {finding.where for finding in course.report.findings}
    lines = [
        line
        for index, line in enumerate(course.lines)
        if (index < _HOTTEST and line["seconds"] > total / 500) or line in on_one or line["where"] in found
    ]
    size, longest = max(1, len(course.ranks)), max(line["most"] for line in lines) or 1

    def bar(line: HotLine, seconds: float, more: str = "") -> Content:
        doing = line["doing"] if line["doing"] in _DOING else "running"
        filled = tag(f"i.{doing}", style=f"width:{share(seconds, longest)}")
        return tag("span", duration(seconds), tag("small", more)), tag("div.bar", filled)

    def row(line: HotLine) -> list[Content]:
        place = tag("b", line["where"]), tag("small", _DOING.get(line["doing"], line["doing"]))
        source = tag("code", line["source"], title=line["source"])
        return [
            (place, source),
            bar(line, line["seconds"] / size),
            bar(line, line["most"], f"rank {line['rank']}"),
        ]

    note = "The time spent at the program's own lines, with the libraries that they call."
    return section(
        "Hottest lines",
        note,
        _table("hot", ["Line", "Mean of all ranks", "Most on one rank"], map(row, lines)),
    )


def attempts(course: JobCourse) -> Markup | None:
    """A job that simply succeeded has nothing to tell here."""
    if not course.ranks or (course.report.status == "ok" and not course.report.attempts):
        return None

    def row(one: PlacedAttempt) -> list[Content]:
        endings: dict[str, list[int]] = {}
        for rank, run in one.runs.items():
            endings.setdefault(run.how, []).append(rank)
        rarest = sorted(endings, key=lambda how: len(endings[how]))[:_MOST_ENDINGS]
        outcome: list[Content] = [
            tag("b", verb(one.report.status).capitalize()),
            f" after {duration(one.ended - one.began)}",
        ]
        for cause in one.report.causes[:1]:
            said = f"{who(cause)}: {shorten(cause.message.partition(chr(10))[0], 300)}"
            stack = traceback(cause.traceback) if one is not course.attempts[-1] else None
            outcome.append(tag("details", tag("summary", said), stack) if stack else tag("div", said))
        return [
            str(one.number),
            outcome,
            [tag("div", f"{name_ranks(endings[how])}: {how}") for how in rarest],
        ]

    shown = course.attempts
    note = ""
    if len(shown) > _MOST_ATTEMPTS:
        shown, note = [shown[0], *shown[1 - _MOST_ATTEMPTS :]], f"The first and the last of {len(shown):,}."
    return section(
        "Attempts", note, _table("ends", ["No.", "Outcome", "How the ranks ended"], map(row, shown))
    )


def _table(kind: str, titles: list[str], rows: Iterable[list[Content]]) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag(f"table.{kind}", tag("tr", (tag("th", title) for title in titles)), body)
