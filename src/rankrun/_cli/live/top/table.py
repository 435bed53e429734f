"""Lays out one answer of a job for `rankrun top`, to fit a screen. No I/O."""

import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable
from statistics import fmean, median
from typing import Any, NamedTuple

from rankrun._base.text import amount, duration
from rankrun._cli.plain import percent, plain, step_time

SILENT = "does not answer. Is it suspended?"
_LEAST_LINE = 16  # columns that LINE keeps before others go
_LONGEST_HOST = 24
_USUAL_STATES = ("running", "sleeping", "waiting")

Glance = dict[str, Any]  # a line of the feed
_Row = dict[str, Any]


class _Column(NamedTuple):
    title: str
    key: str
    spell: Callable[[Any], str]
    worth: int  # the least goes first on a narrow screen
    is_text: bool = False


_COLUMNS = (
    _Column("RANK", "rank", str, 10),
    _Column("HOST", "host", lambda host: _cut(plain(host), _LONGEST_HOST), 3, True),
    _Column("STATE", "state", str, 2, True),
    _Column("STEP", "step", "{:,.0f}".format, 8),
    _Column("STEP TIME", "step_seconds", step_time, 7),
    _Column("WAITING", "waiting", percent, 9),
    _Column("CPU", "cpu_percent", "{:.0f}%".format, 5),
    _Column("MEMORY", "memory_bytes", amount, 4),
    _Column("GPU", "gpu", str, 0),
    _Column("GPU USE", "gpu_percent", "{:.0f}%".format, 6),
    _Column("GPU MEMORY", "gpu_bytes", amount, 1),
    _Column("LINE", "line", plain, 10, True),
)


def lines_of(glance: Glance, width: int = 1 << 30, height: int = 1 << 30) -> list[str]:
    size = len(glance["ranks"])
    facts = [f"{size:,} rank{'s' * (size != 1)}"] * bool(size) + [duration(glance["seconds"])]
    facts += [f"attempt {glance['attempt'] + 1}"] if glance.get("attempt") else []
    title = f"job {glance['id']} ({', '.join(facts)}): {plain(glance['command'])}"
    notes = _notes(glance, width, max(height // 3, height - size - 4))
    room = max(2, height - 3 - len(notes) - bool(notes))
    body = _laid_out(_chosen(_with_gpus(glance["ranks"]), glance.get("findings", []), room), width)
    lines = [title, "", *body, *[""] * bool(body and notes), *notes]
    return [_cut(line, width) for line in lines[:height]]


def _notes(glance: Glance, width: int, room: int) -> list[str]:
    if glance.get("silent"):
        notes = [f"The job {SILENT}"]
    elif not glance["ranks"]:
        notes = ["The job has no ranks now: it is waiting for nodes, or restarting."]
    elif not glance["insight"]:
        notes = ["The job runs with --no-insight, so it has no steps, waits, lines or findings."]
    elif not glance["decides"]:
        notes = ["This node has joined a job. Run top on the job's first node for steps, waits and findings."]
    else:
        notes = []
    notes += [f"* {plain(' '.join(one['message'].split()))}" for one in glance.get("findings", ())]
    lines = [line for note in notes for line in textwrap.wrap(note, max(width, 10), subsequent_indent="  ")]
    if len(lines) > room > 0:
        lines[room - 1 :] = [f"({len(lines) - room + 1} more lines: `rankrun top | cat` prints all)"]
    return lines


def _with_gpus(rows: list[_Row]) -> list[_Row]:
    """Sums up each rank's GPUs. One that has its own does not count another's, such as a stray GPU 0."""
    users = Counter((row["host"], gpu["number"]) for row in rows for gpu in row["gpus"])

    def summary(row: _Row) -> _Row:
        gpus = [gpu for gpu in row["gpus"] if users[row["host"], gpu["number"]] == 1] or row["gpus"]
        busy, used = (
            [gpu[key] for gpu in gpus if gpu[key] is not None] for key in ("busy_percent", "used_bytes")
        )
        return {
            "gpu": ",".join(str(gpu["number"]) for gpu in gpus),
            "gpu_percent": fmean(busy) if busy else None,
            "gpu_bytes": sum(used) if used else None,
        }

    return [row | summary(row) for row in rows]


def _chosen(rows: list[_Row], findings: list[dict[str, Any]], room: int) -> list[_Row]:
    """Keeps the ranks that matter most, and gives the rest one row."""
    if len(rows) <= room:
        return rows
    named = {rank for one in findings if len(one["ranks"]) < room for rank in one["ranks"]}
    states = Counter(row["state"] for row in rows)

    def urgency(row: _Row) -> tuple[bool, int, float, int]:
        rarity = len(rows) if row["state"] in _USUAL_STATES else states[row["state"]]
        # The rank that the others wait for is the one that does not wait.
        return row["rank"] not in named, rarity, 1 if row["waiting"] is None else row["waiting"], row["rank"]

    ordered = sorted(rows, key=urgency)
    shown, rest = ordered[: room - 1], ordered[room - 1 :]
    typical: _Row = {"rank": f"+{len(rest):,}", "gpu": ""}
    for column in _COLUMNS:
        if column.key not in typical and (known := [row[column.key] for row in rest if _has(row, column)]):
            typical[column.key] = Counter(known).most_common(1)[0][0] if column.is_text else median(known)
    return [*sorted(shown, key=lambda row: row["rank"]), typical | {"host": "(median)"}]


def _has(row: _Row, column: _Column) -> bool:
    return row.get(column.key) not in (None, "")


def _laid_out(rows: list[_Row], width: int) -> list[str]:
    """Leaves out the columns of which nothing is known, and those for which there is no room."""
    cells = {
        column: [column.title, *(column.spell(row[column.key]) if _has(row, column) else "-" for row in rows)]
        for column in _COLUMNS
        if any(_has(row, column) for row in rows)
    }
    widths = {column: max(map(_width, texts)) for column, texts in cells.items()}
    line = _COLUMNS[-1]
    wanted, has_trouble = widths.get(line, 0), any(row["state"] not in _USUAL_STATES for row in rows)

    def left() -> int:
        return width - sum(size + 2 for column, size in widths.items() if column != line)

    while len(widths) > 2 and left() < min(wanted, _LEAST_LINE):
        del widths[min(widths, key=lambda one: 9 if one.key == "state" and has_trouble else one.worth)]
    if line in widths:  # its end has the file's name and the number
        cells[line] = [_cut(text[::-1], left())[::-1] for text in cells[line]]

    def padded(column: _Column, text: str) -> str:
        gap = " " * (widths[column] - _width(text))
        return text + gap if column.is_text else gap + text

    columns = ([padded(column, text) for text in cells[column]] for column in widths)
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(one) else 1 + (unicodedata.east_asian_width(one) in "WF") for one in text
    )


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: max(0, width - 2)]
    while text and _width(text) > width - 2:
        text = text[:-1]
    return f"{text}.."[: max(0, width)]
