"""Words what the command prints in place of running a job: its --help, and the plan of --dry-run."""

import json
import textwrap
from collections.abc import Mapping

from rankrun._cli.flags import OWN, TORCHRUN
from rankrun._cli.syntax import help_rows
from rankrun._model.plan import Plan
from rankrun._model.stack_groups import name_ranks

_USAGE = """\
usage: rankrun [options] script.py [args...]    (or -m module, -c code, --no-python command)
       rankrun ps|top|stacks|logs|report|stop|fetch|doctor|submit [--help]    or --version
"""
_WHY_WARM = "nothing rules it out. Which imports the ranks share shows only as they start, in report.json"
_SHOWN_NODES = 40


def help_text() -> str:
    plain = " ".join(flag.name for flag in TORCHRUN if not flag.help)
    rest = textwrap.fill(plain, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    own = help_rows(OWN)
    theirs = f"{help_rows(TORCHRUN)}\n{rest}"
    return f"{_USAGE}options (S is in seconds):\n{own}\ntorchrun's options:\n{theirs}"


def plan_text(plan: Plan, why_cold: str, origins: Mapping[str, str], *, as_json: bool) -> str:
    """Says which rank would run where, whether the start would be warm, and why."""
    via = "join" if plan.rendezvous else plan.via
    start, why_warm = ("cold", why_cold) if why_cold else ("warm", _WHY_WARM)
    if as_json:
        nodes: dict[int, tuple[str, list[int]]] = {}
        for node in plan.nodes:
            nodes.setdefault(node.node_rank, (node.host, []))[1].extend(node.ranks)
        listed = [{"host": host, "ranks": ranks} for host, ranks in nodes.values()]
        why = f"{via}, because {plan.why}; {start}, because {why_warm}"
        found = {"via": via, "start": start, "why": why, "nodes": listed}
        return json.dumps(found | ({"origins": origins} if origins else {}))
    lines = [f"via:   {via}, because {plan.why}", f"start: {start}, because {why_warm}"]
    for node in plan.nodes[:_SHOWN_NODES]:
        gpus = f" on GPUs {','.join(map(str, node.gpus))}" if node.gpus else ""
        share = (
            f"as many ranks as --nproc-per-node {plan.ranks_per} finds"
            if plan.ranks_per
            else name_ranks(node.ranks)
        )
        lines.append(f"{node.host}: {share}{gpus}")
    if len(plan.nodes) > _SHOWN_NODES:
        lines.append(f"and {len(plan.nodes) - _SHOWN_NODES} more nodes, which --json lists")
    if plan.spares:
        lines.append(f"spares: {', '.join(node.host for node in plan.spares)}")
    lines += [f"{value}: from {place}" for value, place in origins.items()]
    return "\n".join(lines)
