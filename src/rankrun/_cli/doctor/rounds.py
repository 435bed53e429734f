"""Chooses the doctor's trials: each GPU alone, the links in each node, those between nodes, and then all.

Trials that share no GPU and no node's network run at the same time, so the number of rounds does not grow
with the number of nodes. Whatever fails is tried again with the transport that it may depend on switched off.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median_high
from typing import NamedTuple, TypeVar

from rankrun._cli.doctor.trials import Endpoint, Trial, TrialResult

NO_P2P, NO_IB = "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"
_PARTNERS = 7  # of each node, so that up to 8 nodes have all their links tried
_SLOW = 0.5  # of the usual speed
_ENOUGH = 8  # links, from two rounds or more. If all of them ended alike, so would the rest of their kind
_MOST_CHECKS = 8  # rounds that are spent on confirming bad news
_PATIENT = 4  # times the usual limit, for a GPU's first use and for the group of all

_T = TypeVar("_T")
Pair = tuple[Endpoint, Endpoint]
Ends = tuple[Endpoint, ...]


class Equipment(NamedTuple):
    gpus: tuple[int, ...]  # those to try, by their places among the visible ones
    model: str


class Tried(NamedTuple):
    """What became of some ends. A speed was reached with `switch`, and an error beside it was met without."""

    speed: float | None
    error: str = ""
    switch: str = ""


class Examination:
    """`play` runs one round, with so many times the usual limit on each step."""

    def __init__(
        self, nodes: Sequence[Equipment], play: Callable[[list[Trial], int], list[TrialResult]]
    ) -> None:
        self.nodes, self._play = nodes, play
        self.alone: dict[Endpoint, Tried] = {}
        self.links: dict[Pair, Tried] = {}
        self.together: dict[Ends, Tried] = {}
        self.untried: list[Pair] = []
        self._measured_again: set[Pair] = set()

    def run(self) -> None:
        gpus = [Endpoint(node, gpu) for node, own in enumerate(self.nodes) for gpu in own.gpus]
        self.alone = dict(zip(gpus, self._try([Trial([gpu]) for gpu in gpus], _PATIENT), strict=True))
        cards = _by_node(gpu for gpu in gpus if not self.alone[gpu].error)
        self._sweep(_side_by_side(map(_inside, cards)))
        networks = [cards] if cards else []
        if len(cards) < len(self.nodes):  # a job on all of them would use gloo
            networks.append([[Endpoint(node, None)] for node in range(len(self.nodes))])
        for network in networks:
            self._sweep(_between(network))
        self._measure_again()
        self._cross_check()
        self._measure_again()
        for network in networks:
            self._try_together([end for node in network for end in node])

    def slow(self) -> dict[Pair, float]:
        """Gives the links that are far slower than their like, each with the usual speed."""
        speeds = {pair: tried.speed for pair, tried in self.links.items() if tried.speed and not tried.switch}
        kinds: dict[Hashable, dict[Pair, float]] = defaultdict(dict)
        twins: dict[Hashable, dict[Pair, float]] = defaultdict(dict)  # the same two GPUs of like nodes
        for pair, speed in speeds.items():
            kinds[_kind(pair)][pair] = speed
            if is_inside(pair):
                twins[self.nodes[pair[0].node], pair[0].gpu, pair[1].gpu][pair] = speed
        found: dict[Pair, float] = {}
        for links in twins.values():
            found |= _below(links, median_high(links.values()))
        for links in kinds.values():
            if is_inside(next(iter(links))):
                low = _below(links, median_high(links.values()))
                # Where each GPU has as many slow links as every other, the machine is built that way.
                counts = Counter(end for pair in low for end in pair)
                found |= low if len({counts[end] for pair in links for end in pair}) > 1 else {}
            else:  # by each end's best link, since one slow node of three spoils most links
                best: dict[Endpoint, float] = defaultdict(float)
                for pair, speed in links.items():
                    best.update((end, max(best[end], speed)) for end in pair)
                found |= _below(links, median_high(best.values()))
        return found

    def _sweep(self, rounds: Iterable[list[Pair]]) -> None:
        """Tries the links. Each hang takes its time, so a kind of link is not left to hang over and over."""
        seen: dict[Hashable, list[Tried]] = defaultdict(list)
        settled: dict[Hashable, Tried] = {}
        for number, pairs in enumerate(rounds):
            wanted = [pair for pair in pairs if _kind(pair) not in settled or settled[_kind(pair)].switch]
            self.untried += {*pairs} - {*wanted}
            for pair, tried in zip(wanted, self._try_links(wanted, settled), strict=True):
                self.links[pair] = tried
                seen[_kind(pair)].append(tried)
            for kind, all_tried in seen.items():
                alike = all(tried.error and tried.switch == all_tried[0].switch for tried in all_tried)
                if number and len(all_tried) >= _ENOUGH and alike:
                    settled[kind] = all_tried[0]

    def _try_links(self, pairs: Sequence[Pair], settled: dict[Hashable, Tried]) -> list[Tried]:
        plain = [pair for pair in pairs if _kind(pair) not in settled]
        found = {pair: settled[_kind(pair)]._replace(speed=None, switch="") for pair in {*pairs} - {*plain}}
        found.update(zip(plain, self._try([Trial(list(pair)) for pair in plain]), strict=True))
        failed = [pair for pair in pairs if found[pair].error and pair[0].gpu is not None]
        trials = [Trial(list(pair), NO_P2P if is_inside(pair) else NO_IB) for pair in failed]
        for pair, trial, again in zip(failed, trials, self._try(trials), strict=True):
            if not again.error:
                found[pair] = Tried(again.speed, found[pair].error, trial.switch)
        return [found[pair] for pair in pairs]

    def _measure_again(self) -> None:
        """A link may have been slow only because it shared a bus with another trial, or met other traffic."""
        confirmed, slow = 0, self.slow()
        while confirmed < _MOST_CHECKS and (
            left := [pair for pair in slow if pair not in self._measured_again]
        ):
            pairs = _apart(left)[0]
            self._measured_again.update(pairs)
            for pair, again in zip(pairs, self._try([Trial(list(pair)) for pair in pairs]), strict=True):
                self.links[pair] = Tried(max(again.speed or 0, self.links[pair].speed or 0))
            slow = self.slow()
            confirmed += all(pair in slow for pair in pairs)

    def _cross_check(self) -> None:
        """Gives each end of a bad link between nodes a sound partner, to show which end is at fault."""
        slow = self.slow()
        between = [pair for pair in self.links if not is_inside(pair)]
        good = {end for pair in between if not self.links[pair].error and pair not in slow for end in pair}
        doubtful = {end for pair in between for end in pair} - good
        checks = []
        for turn, end in enumerate(sorted(doubtful, key=_order)):
            fitting = [one for one in good if one.node != end.node and (one.gpu is None) == (end.gpu is None)]
            pairs = sorted((_pair(end, one) for one in fitting), key=lambda pair: [*map(_order, pair)])
            fresh = [pair for pair in pairs if pair not in self.links]
            # Some networks join only GPUs of the same number.
            if choice := [pair for pair in fresh if pair[0].gpu == pair[1].gpu] or fresh:
                checks.append(choice[turn % len(choice)])
        for pairs in _apart(checks)[:_MOST_CHECKS]:
            self.links.update(zip(pairs, self._try_links(pairs, {}), strict=True))

    def _try_together(self, ends: list[Endpoint]) -> None:
        """Leaves out the nodes and GPUs whose links are broken, which would only hang it."""
        members = set(ends)
        links = dict.fromkeys(self.untried, Tried(None)) | self.links
        own = {pair: tried for pair, tried in links.items() if pair[0] in members}
        between = [tried for pair, tried in own.items() if not is_inside(pair)]
        broken = [pair for pair, tried in own.items() if tried.speed is None]
        cut_off = _cover((one.node, other.node) for one, other in broken if one.node != other.node)
        faulty = _cover(filter(is_inside, broken))
        ends = [end for end in ends if end.node not in cut_off and end not in faulty]
        if len(members) > len(ends) == 1 or (between and all(tried.speed is None for tried in between)):
            return
        needed = " ".join(sorted({tried.switch for tried in own.values() if tried.switch}))
        [found] = self._try([Trial(ends, needed)], _PATIENT)
        if not found.error:
            found = found._replace(switch=needed)
        elif not needed and ends[0].gpu is not None:
            nodes = len(_by_node(ends))
            for switch in [NO_P2P] * (len(ends) > nodes) + [NO_IB] * (nodes > 1):
                [again] = self._try([Trial(ends, switch)], _PATIENT)
                if not again.error:
                    found = Tried(again.speed, found.error, switch)
                    break
        self.together[tuple(ends)] = found

    def _try(self, trials: list[Trial], patience: int = 1) -> list[Tried]:
        results = self._play(trials, patience) if trials else []
        return [Tried(None, result.error) if result.error else Tried(result.speed) for result in results]


def is_inside(pair: Pair) -> bool:
    return pair[0].node == pair[1].node


def _kind(pair: Pair) -> Hashable:
    """Links of one kind are those in one node, or those between nodes with one backend."""
    return pair[0].node if is_inside(pair) else "gloo" if pair[0].gpu is None else "nccl"


def _below(links: dict[Pair, float], usual: float) -> dict[Pair, float]:
    return {pair: usual for pair, speed in links.items() if speed < _SLOW * usual}


def _cover(pairs: Iterable[tuple[_T, _T]]) -> set[_T]:
    """Picks a member of every pair, and few in all."""
    left, picked = list(pairs), set()
    while left:
        picked.add(worst := Counter(end for pair in left for end in reversed(pair)).most_common(1)[0][0])
        left = [pair for pair in left if worst not in pair]
    return picked


def _order(end: Endpoint) -> tuple[int, int]:
    return end.node, end.gpu or 0


def _pair(one: Endpoint, other: Endpoint) -> Pair:
    return (one, other) if _order(one) < _order(other) else (other, one)


def _by_node(ends: Iterable[Endpoint]) -> list[list[Endpoint]]:
    return [list(own) for _, own in itertools.groupby(ends, lambda end: end.node)]


def _matches(count: int, turn: int) -> list[tuple[int, int]]:
    """Gives a round of a tournament, in which all of `count` players meet within `_turns(count)` rounds."""
    circle = _turns(count)
    pairs = [((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)]
    return pairs + [(turn % circle, circle)] * (circle < count)


def _turns(count: int) -> int:
    return count - 1 + count % 2


def _inside(gpus: list[Endpoint]) -> list[list[Pair]]:
    count = len(gpus)
    return [[_pair(gpus[a], gpus[b]) for a, b in _matches(count, turn)] for turn in range(_turns(count))]


def _between(nodes: list[list[Endpoint]]) -> list[list[Pair]]:
    """Each round has other partners, and also the next GPU, which may have a network card of its own."""
    count, most = len(nodes), max(map(len, nodes))
    rounds = [
        [_pair(*(nodes[one][turn % len(nodes[one])] for one in match)) for match in _matches(count, turn)]
        for turn in range(max(min(_turns(count), _PARTNERS), most))
    ]
    if count > 1:  # in an odd number, one node has sat out each round
        used = {end for pairs in rounds for pair in pairs for end in pair}
        missed = [
            _pair(end, nodes[index - 1][place % len(nodes[index - 1])])
            for index, node in enumerate(nodes)
            for place, end in enumerate(node)
            if end not in used
        ]
        rounds += _apart(missed)
    return rounds


def _side_by_side(schedules: Iterable[list[list[Pair]]]) -> list[list[Pair]]:
    rounds = itertools.zip_longest(*schedules, fillvalue=[])
    return [[pair for pairs in parts for pair in pairs] for parts in rounds]


def _apart(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Packs links into rounds in which no node has two."""
    rounds: list[tuple[set[int], list[Pair]]] = []
    for pair in pairs:
        nodes = {end.node for end in pair}
        if not (free := next((one for one in rounds if not one[0] & nodes), None)):
            rounds.append(free := (set(), []))
        free[0].update(nodes)
        free[1].append(pair)
    return [pairs for _, pairs in rounds]
