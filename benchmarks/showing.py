"""Measurements as a table for the terminal, and as a chart for the manual."""

import math
import statistics
from html import escape

_COLUMNS = "{:<58} {:>9} {:>9}  {:<10} {:>9} {:>9} {:>7}  {}"
HEADING = _COLUMNS.format("", "median", "tail", "peer", "median", "tail", "ratio", "target")
LEGEND = "The tail is the 95th percentile of 20 runs or more, and otherwise the worst run."

_OURS, _PEER, _INK = "#0b6bcb", "#aab2bd", "#24292f"
_WIDTH, _LEFT, _BAR, _ROW = 760, 16, 480, 62


def line(row):
    targets = [f"{row.least_ratio:g}x"] if row.least_ratio is not None else []
    targets += [amount(row.limit, row.unit)] if row.limit is not None else []
    note = f"{', '.join(targets)}: {'met' if row.met else 'MISSED'}" if targets else ""
    note += f" (failed runs of the peer, repeated: {row.peer_failures})" if row.peer_failures else ""
    ours, peer = _summary(row.ours, row.unit), _summary(row.peer, row.unit)
    text = _COLUMNS.format(row.name, *ours, row.peer_name, *peer, _times(row.ratio), note).rstrip()
    return f"{text}\n    FAILED: {row.error}" if row.error else text


def amount(value, unit):
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def chart(rows):
    """An SVG with a pair of bars for each row that is meant to beat its peer, each pair on its own scale."""
    rows = [row for row in rows if row.ratio and not row.error and (row.least_ratio or 0) > 1]
    height = _ROW * len(rows) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        f' font-family="sans-serif" font-size="12" fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(_LEFT, height - 12, "Medians of paired runs. Shorter is better; each pair has its own scale."),
    ]
    for index, row in enumerate(rows):
        top = 24 + _ROW * index
        ours, peer = statistics.median(row.ours), statistics.median(row.peer)
        parts.append(_text(_LEFT, top, row.name, 'font-size="13" font-weight="bold"'))
        for y, value, name, colour in (
            (top + 7, ours, "rankrun", _OURS),
            (top + 23, peer, row.peer_name, _PEER),
        ):
            length = max(1, _BAR * value / max(ours, peer))
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>')
            parts.append(_text(_LEFT + length + 6, y + 11, f"{name} {amount(value, row.unit)}"))
        style = f'font-size="20" font-weight="bold" text-anchor="end" fill="{_OURS}"'
        parts.append(_text(_WIDTH - _LEFT, top + 20, _times(row.ratio), style))
    return "\n".join([*parts, "</svg>\n"])


def _summary(values, unit):
    if not values:
        return "", ""
    tail = sorted(values)[math.ceil(0.95 * len(values)) - 1]
    return amount(statistics.median(values), unit), amount(tail, unit)


def _times(ratio):
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 2 else 2}f}x"


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'
