"""Lays out the doctor's results: short as text however many nodes there are, and whole as JSON."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from rankrun._base.text import columns
from rankrun._cli.doctor.findings import Problem, rate
from rankrun._cli.doctor.rounds import Examination, Tried, is_inside

Row = dict[str, str]

_COLUMNS = ("node", "start", "python", "rankrun", "torch", "GPUs", "address", "reach", "all_reduce")
_LINK_COLUMNS = ("GPU to GPU", "to other nodes")
_MOST_ROWS, _MOST_NAMES, _MOST_DETAILS, _MOST_GRIDS, _WIDEST_GRID = 16, 8, 3, 2, 8


def as_text(
    rows: dict[str, Row], problems: Sequence[Problem], exam: Examination, hosts: Sequence[str]
) -> str:
    """`hosts` are those of the examination's nodes."""
    troubled = {host for problem in problems for host in problem.hosts}
    parts = [_table(rows, troubled, exam, hosts), *_grids(exam, hosts), _totals(exam)]
    alike: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        alike[problem.text].append(problem)
    for text, same in alike.items():
        names = ", ".join(problem.subject for problem in same[:_MOST_NAMES])
        more = f" and {len(same) - _MOST_NAMES} more" * (len(same) > _MOST_NAMES)
        parts.append([f"{names}{more}: {text}", *textwrap.indent(_details(same), "    ").splitlines()])
    if not problems:
        parts.append(["No problems found."])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def as_json(
    rows: dict[str, Row], problems: Sequence[Problem], exam: Examination, hosts: Sequence[str]
) -> str:
    slow = exam.slow()
    links = [
        {
            "ends": [{"host": hosts[end.node], "gpu": end.gpu} for end in pair],
            "bytes_per_second": tried.speed and round(tried.speed),
            "slow": pair in slow,
            "error": tried.error or None,
            "needs": f"{tried.switch}=1" if tried.switch else None,
        }
        for pair, tried in exam.links.items()
    ]
    nodes = [{name: row.get(name) for name in _COLUMNS} for row in rows.values()]
    return json.dumps({"nodes": nodes, "links": links, "problems": [one._asdict() for one in problems]})


def _details(same: list[Problem]) -> str:
    first: dict[str, str] = {}  # who had each
    for problem in same:
        first.setdefault(problem.detail, problem.subject)
    if len(first) == 1:
        return same[0].detail
    return "\n".join([f"{subject}: {detail}" for detail, subject in first.items() if detail][:_MOST_DETAILS])


def _table(rows: dict[str, Row], troubled: set[str], exam: Examination, hosts: Sequence[str]) -> list[str]:
    links: dict[tuple[str, str], list[Tried]] = defaultdict(list)
    on_gpus = {end.node for pair in exam.links for end in pair if end.gpu is not None and not is_inside(pair)}
    for pair, tried in exam.links.items():
        for node in {end.node for end in pair}:
            if pair[0].gpu is not None or node not in on_gpus:  # one backend's speeds in a cell
                links[hosts[node], _LINK_COLUMNS[not is_inside(pair)]].append(tried)
    extra = [name for name in _LINK_COLUMNS if any((host, name) in links for host in rows)]
    shown = set(sorted(rows, key=lambda host: host not in troubled)[:_MOST_ROWS])
    cells = [
        [*(row.get(name, "-") for name in _COLUMNS), *(_span(links[host, name]) for name in extra)]
        for host, row in rows.items()
        if host in shown
    ]
    more = [f"and {len(rows) - len(shown)} more nodes, which --json lists"] * (len(rows) > len(shown))
    return [*columns([[*_COLUMNS, *extra], *cells]), *more]


def _span(links: list[Tried]) -> str:
    speeds = sorted(tried.speed for tried in links if tried.speed)
    words = []
    if speeds:
        (low, low_unit), (high, unit) = rate(speeds[0]).split(), rate(speeds[-1]).split()
        start = f"{low} {low_unit} to " if low_unit != unit else f"{low} to " * (low != high)
        words.append(f"{start}{high} {unit}")
    if broken := len(links) - len(speeds):
        words.append(f"{broken} broken")
    return ", ".join(words) or "-"


def _grids(exam: Examination, hosts: Sequence[str]) -> list[list[str]]:
    """Gives each link's speed: in nodes with a bad one or else the first, and among a few nodes."""
    inside: dict[int, dict[tuple[int, int], list[Tried]]] = defaultdict(dict)
    between: dict[bool, dict[tuple[int, int], list[Tried]]] = defaultdict(lambda: defaultdict(list))
    for (one, other), tried in exam.links.items():
        if one.node == other.node:
            place = exam.nodes[one.node].gpus.index
            inside[one.node][place(one.gpu), place(other.gpu)] = [tried]
        else:
            between[one.gpu is None][one.node, other.node].append(tried)
    bad = [*exam.slow(), *(pair for pair, tried in exam.links.items() if tried.error)]
    chosen = sorted({pair[0].node for pair in bad if is_inside(pair)})[:_MOST_GRIDS] or list(inside)[:1]
    grids = [
        _grid(hosts[node], [f"GPU {gpu}" for gpu in exam.nodes[node].gpus], inside[node]) for node in chosen
    ]
    if len(hosts) <= _WIDEST_GRID:
        grids += [_grid("gloo" if gloo else "nccl", hosts, links) for gloo, links in between.items()]
    return grids


def _grid(title: str, names: Sequence[str], links: dict[tuple[int, int], list[Tried]]) -> list[str]:
    """A cell has the worst of its links. One link alone needs no grid."""
    if len(links) < 2:
        return []
    speeds = {place: min(tried.speed or 0 for tried in own) for place, own in links.items()}
    unit, name = (1e9, "GB/s") if max(speeds.values()) >= 1e9 else (1e6, "MB/s")

    def cell(row: int, column: int) -> str:
        if (speed := speeds.get((row, column))) is None:
            return "-" * (row < column)
        return f"{speed / unit:.{(speed < 10 * unit) + (speed < unit)}f}" if speed else "broken"

    others = range(1, len(names))
    body = [[names[row], *(cell(row, column) for column in others)] for row in range(len(names) - 1)]
    return columns([[f"{title}, {name}", *names[1:]], *body])


def _totals(exam: Examination) -> list[str]:
    lines = []
    for ends, tried in exam.together.items():
        if tried.speed and len(ends) > 2:
            what = "nodes" if ends[0].gpu is None else "GPUs"
            switches = "".join(f", with {name}=1" for name in tried.switch.split())
            lines.append(f"all_reduce on {len(ends)} {what} together: {rate(tried.speed)}{switches}")
    if exam.untried:
        lines.append(f"{len(exam.untried)} more links were not tried, since all like them failed.")
    return lines
