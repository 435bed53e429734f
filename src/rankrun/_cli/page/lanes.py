"""Draws the ranks across restarts: a lane for each, or for each group of a large job."""

from collections.abc import Callable
from itertools import groupby
from statistics import fmean, median

from rankrun._base.text import some_of
from rankrun._cli.page.axes import WIDE, drawing, share, time_axis
from rankrun._cli.page.course import JobCourse, PlacedAttempt, verb
from rankrun._cli.page.markup import Content, Markup, key, section, tag
from rankrun._cli.plain import percent
from rankrun._model.stack_groups import name_ranks

_MOST_ALONE = 32  # up to this size every rank has a lane
_GROUPS = 16
_MOST_MARKED = 30  # attempts
_HIGH = 100
# From the most telling, which a group's mark shows, to the least.
_FATES = {
    "cause": ("✕", "cause of the failure"),
    "stopped": ("", "stopped or cut off"),
    "finished": ("✓", "finished"),
}


def timeline(course: JobCourse, why_unsampled: str) -> Markup | None:
    if not course.ranks:
        return None
    notable = {rank: index for index, group in enumerate(course.notable()) for rank in group}
    groups, has_waits = _groups(course, notable), bool(course.waited)
    rows: list[Content] = [tag("div"), _attempt_labels(course), tag("div.share.head", "waited" * has_waits)]
    for ranks in groups:
        style = ".notable" * (ranks[0] in notable)
        waits = [course.waited[rank] for rank in ranks if rank in course.waited]
        hosts = list(dict.fromkeys(course.hosts[rank] for rank in ranks))
        place = tag("small", hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts", title=some_of(hosts))
        rows += [
            tag(f"div.name{style}", tag("span", name_ranks(ranks)), place),
            _lane(course, ranks),
            tag(f"div.share{style}", percent(fmean(waits)) if waits else ""),
        ]
    title = "time since the job began" if course.times else "time that the ranks ran"
    rows += [tag("div"), time_axis(course.end, 10, title)]
    fates = {run.fate for one in course.attempts for run in one.runs.values()}
    states = [
        key("running", "working"),
        key("loading", "in a DataLoader"),
        key("waiting", "waiting for others"),
    ]
    legend = [
        *(states if has_waits else []),
        key("alive", "not sampled" if has_waits else "running"),
        *(key(f"mark.{fate}", label, sign) for fate, (sign, label) in _FATES.items() if fate in fates),
    ]
    notes = [_who_waited(course) if has_waits else why_unsampled]
    if len(groups) < len(course.ranks):
        notes.append("A lane of several ranks shows their mean, and ranks that stand out have their own.")
    lanes = tag("div.lanes" + ".many" * (len(groups) > 8), rows)
    return section("Ranks over time", " ".join(notes), tag("div.legend", legend), lanes)


def _who_waited(course: JobCourse) -> str:
    usual = f"The median rank spent {percent(median(course.waited.values()))} of its time waiting for others"
    if not (awaited := course.awaited()):
        return f"{usual}."
    text = (
        f"{usual}, and {name_ranks(awaited)} only {percent(fmean(map(course.waited.__getitem__, awaited)))}."
    )
    if line := next(filter(None, map(course.extra_line, awaited)), None):
        text += f" Rank {line['rank']} spent most of its extra time at {line['where']}."
    return text


def _groups(course: JobCourse, notable: dict[int, int]) -> list[list[int]]:
    """Cuts the ranks into runs, whose length is a power of two so that nodes tend to stay whole."""
    if len(course.ranks) <= _MOST_ALONE:
        return [[rank] for rank in course.ranks]
    length = 1 << (course.ranks[-1] // _GROUPS).bit_length()
    runs = groupby(course.ranks, lambda rank: (rank // length, notable.get(rank)))
    return [list(ranks) for _, ranks in runs]


def _attempt_labels(course: JobCourse) -> Markup:
    def label(one: PlacedAttempt) -> Markup:
        text = f"attempt {one.number} {verb(one.report.status)}"
        box = f"left:{share(one.began, course.end)};width:{share(one.ended - one.began, course.end)}"
        return tag("span", text, style=box, title=text)

    return tag(
        "div.attempts", map(label, course.attempts[-_MOST_MARKED:]) if course.report.attempts else None
    )


def _lane(course: JobCourse, ranks: list[int]) -> Markup:
    spans, marks = [], []
    for one in course.attempts:
        if runs := [one.runs[rank] for rank in ranks if rank in one.runs]:
            spans.append((runs[0].began, max(run.ended for run in runs)))
            run = min(runs, key=lambda run: (list(_FATES).index(run.fate), -run.ended))
            alike = [rank for rank in ranks if rank in one.runs and one.runs[rank][2:] == run[2:]]
            place, hint = f"left:{share(run.ended, course.end)}", f"{name_ranks(alike)}: {run.how}"
            marks.append(tag(f"i.mark.{run.fate}", _FATES[run.fate][0], style=place, title=hint))
    waits, loads = (course.columns(series, ranks) for series in ("waiting", "loading"))
    waiting, loading = ([fmean(known) if known else 0.0 for known in one] for one in (waits, loads))
    pieces = [piece for piece in course.pieces(spans) if waits[piece[0]]]

    def x(seconds: float) -> str:
        return f"{WIDE * seconds / course.end:.1f}"

    def area(kind: str, height: Callable[[int], float]) -> Markup:
        """Fills from the lane's floor, with one outline for each unbroken run, which leaves no seams."""
        path, reached = "", None
        for index, start, end in pieces:
            if start != reached:
                path += f"V{_HIGH}z" * bool(path) + f"M{x(start)} {_HIGH}"
            path, reached = f"{path}V{_HIGH * (1 - max(0, height(index))):.0f}H{x(end)}", end
        return tag(f"path.{kind}", d=path and f"{path}V{_HIGH}z")

    alive = "".join(f"M{x(began)} 35H{x(ended)}V65H{x(began)}z" for began, ended in spans)
    return tag(
        "div.lane",
        drawing(
            _HIGH,
            tag("path.alive", d=alive),
            area("waiting", lambda index: 1),
            area("loading", lambda index: 1 - waiting[index]),
            area("running", lambda index: 1 - waiting[index] - loading[index]),
            label=f"the time of {name_ranks(ranks)}",
        ),
        marks[-_MOST_MARKED:],
    )
