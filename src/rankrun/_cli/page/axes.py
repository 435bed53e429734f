"""Chooses round ticks and units, and draws the axis of time that all charts share.

A drawing stretches to any width, so its labels are HTML beside it and keep their size.
"""

import math
from collections.abc import Sequence

from rankrun._cli.page.markup import Content, Markup, tag

WIDE = 1000  # a drawing's own units across
Units = Sequence[tuple[float, str]]  # each one's size and name, the smallest first
_TIME: Units = ((1, "s"), (60, "min"), (3600, "h"))


def unit_for(most: float, units: Units, least: float = 1) -> tuple[float, str]:
    """Picks the largest unit of which `most` has at least `least`."""
    return next((unit for unit in reversed(units) if most >= least * unit[0]), units[0])


def tick_step(most: float, count: int) -> float:
    """Gives the least round step of which `count` reach `most`."""
    power = 10.0 ** math.floor(math.log10(most / count))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * count >= most * 0.999)


def share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.2f}%"


def drawing(height: int, *content: Content, label: str = "") -> Markup:
    box = f"0 0 {WIDE} {height}"
    return tag("svg", content, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)


def time_axis(end: float, count: int, title: str = "time since the job began") -> Markup:
    size, unit = unit_for(end, _TIME, 4)
    step = tick_step(end / size, count)
    ticks = (index * step for index in range(int(end / size / step) + 1))
    labels = [tag("span", f"{tick:g}", style=f"left:{share(tick * size, end)}") for tick in ticks]
    return tag("div.xaxis", tag("div.ticks", labels), tag("div.unit", f"{title} ({unit})"))
