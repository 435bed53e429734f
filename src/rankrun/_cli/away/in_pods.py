"""Detaches a job whose nodes are pods: it makes them, and runs the command from the first."""

import os

from rankrun._cli.away.sending import OtherMachine, run_on
from rankrun._cli.away.words import syntax_of
from rankrun._cli.parser import Command
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._plan.check import check_program
from rankrun._plan.layout import make_plan
from rankrun._transport.choose import launcher_words
from rankrun._transport.kubernetes.entry import PROGRAM
from rankrun._transport.table import TRANSPORTS, traits_of

_REACHING = ("via", "cmd", "image", "python", "envfile", "ship", "ship_also", "node_timeout")


def needs_pods(options: Options) -> bool:
    """Says whether the job has pods, and this is not the first of them."""
    return bool(options.via and TRANSPORTS[options.via].runs_image) and options.cmd != PROGRAM


def detach_in_pods(command: Command, words: list[str]) -> int:
    from rankrun._transport.kubernetes.detached import pods_with_gates

    options = command.options._replace(keep_warm=None)
    plan = make_plan(options, os.environ)
    check_program(command.program, options, os.getcwd())
    kubectl = launcher_words(options.cmd, traits_of(plan).launcher)
    hosts = [node.host for node in (*plan.nodes, *plan.spares)]
    with pods_with_gates(kubectl, hosts, options) as pod:
        landing = Plan(plan.via, plan.why, numbered([(pod.host, 1, ())]))
        reaching = Options()._replace(**{name: getattr(options, name) for name in _REACHING})
        there = OtherMachine(pod.name, pod.shell, landing, reaching, variables=False)
        # What is left running would keep its pod for good. Files go to the first pod, which waits longest.
        return run_on(there, _with_flags(words, f"--cmd={PROGRAM}", "--leftovers=kill", "--fetch"))


def _with_flags(words: list[str], *flags: str) -> list[str]:
    """Puts them after the others, where they win."""
    syntax = syntax_of(words)[1]
    assert syntax
    end = syntax.scan(words)[0][-1][2] + 1
    return [*words[:end], *flags, *words[end:]]
