"""Puts what was found into words."""

from collections.abc import Mapping

from rankrun._base.text import amount, duration, some_of
from rankrun._model.report import Finding
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.insight.timing.growth import Growth
from rankrun._observers.insight.timing.messages import LOADING
from rankrun._observers.insight.timing.starvation import Starved
from rankrun._observers.insight.timing.stragglers import Straggler

_LONGEST_LIST = 40  # characters


def of_straggler(found: Straggler, hosts: Mapping[int, str], where: str) -> Finding:
    was, its = ("was", "its") if len(found.ranks) == 1 else ("were", "their")
    whom = _named(found.ranks)
    its_hosts = {hosts[rank] for rank in found.ranks}
    if len(set(hosts.values())) > 1:
        on = some_of(sorted(its_hosts))
        is_whole = sum(host in its_hosts for host in hosts.values()) == len(found.ranks) > len(its_hosts)
        whom = f"all ranks of {on} ({whom})" if is_whole else f"{whom} on {on}"
    if found.doing == LOADING:
        what = f"{was} in {its} DataLoader at {where}"
    elif where:
        what = f"{was} at {where}" + (f", in {found.inside}" if found.inside else "")
    else:
        what = f"{was} slower throughout, at no one line"
    when = "" if found.is_steady else ", on and off,"
    message = (
        f"{_named(found.waiters)} spent {found.waited:.0%} of the time waiting for {whom},"
        f" which{when} {what}. That has cost {duration(found.lost)} of {duration(found.seconds)}."
    )
    return Finding("straggler", found.ranks, message, where or None, found.step)


def of_starvation(found: Starved, where: str) -> Finding:
    who, its = (
        ("all ranks", "their DataLoaders") if found.ranks[1:] else (_named(found.ranks), "its DataLoader")
    )
    message = (
        f"{who} spent {found.share:.0%} of the time in {its}{where and f', at {where}'}:"
        f" {found.wait * 1000:,.0f} ms in each step."
        " More workers, or less work for each sample, would save that."
    )
    return Finding("input_bound", found.ranks, message, where or None, found.step)


def of_growth(found: Mapping[int, Growth], kind: str) -> Finding:
    worst = max(found.values())
    message = (
        f"the {kind} of {_named(sorted(found))} grows by {'up to ' * (len(found) > 1)}"
        f"{amount(worst.each_step)} in each step, from {amount(worst.first)} at step {worst.step:,}"
        f" to {amount(worst.last)}."
        " Is something kept from every step, such as a loss with its graph?"
    )
    return Finding("memory_growth", sorted(found), message, None, worst.step)


def _named(ranks: list[int]) -> str:
    return words if len(words := name_ranks(ranks)) <= _LONGEST_LIST else f"{len(ranks):,} ranks"
