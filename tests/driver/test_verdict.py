"""The verdict against simulated ranks, whose news travels at random speeds. No process is started."""

import heapq
import itertools
import math
import random
import signal

import pytest

from rankrun._driver.verdict import Verdict
from rankrun._model.frame import Frame
from rankrun._model.plan import numbered
from rankrun._model.ranks import rank_specs_of
from rankrun._wire import messages as m

SEEDS = range(150)
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
WAITED = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms"


class World:
    """Ranks in a ring, each of which fails soon after a neighbour's connections close.

    In a `known` framework it fails with words that rankrun recognises. Each node's news keeps its order.
    """

    def __init__(self, seed, *, known=True, **options):
        self.rng = rng = random.Random(seed)
        counts = [rng.randint(2, 4)] + [rng.randint(1, 4) for _ in range(rng.randrange(4))]
        self.rank_specs = rank_specs_of(
            numbered((f"node{index}", count, ()) for index, count in enumerate(counts))
        )
        self.ranks = range(len(self.rank_specs))
        self.verdict = Verdict(self.rank_specs, **options)
        self.now, self.orders, self.handling = 0.0, [], {}
        self.communicating = set(self.ranks)
        self._known, self._alive, self._held = known, set(self.ranks), {}
        self._events, self._counter, self._line_free = [], itertools.count(), {}
        for rank in self.ranks:
            self.say(m.Started(rank, 100 + rank))

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._counter), action, args))

    def say(self, message):
        host = self.rank_specs[message.rank].host
        delay = max(self._line_free.get(host, 0) - self.now + 1e-6, self.rng.uniform(0, 0.1))
        self._line_free[host] = self.now + delay
        self.after(delay, lambda: self.verdict.hear(message, self.now))

    def raises(self, rank, message, symptom=""):
        if rank in self._alive:
            self.communicating.discard(rank)
            self._held[rank] = 1
            self.say(m.Failed(rank, "exception", 1, message, f"trace\n{message}\n", symptom))

    def exits(self, rank, code=None, number=None, words=""):
        if rank in self._alive:
            self._alive.remove(rank)
            self.disconnects(rank)  # the kernel does this before the agent hears of anything
            self.after(self.rng.uniform(0, 0.05), self.say, m.Exited(rank, code, number, words))

    def disconnects(self, rank):
        self.communicating.discard(rank)
        for peer in ((rank - 1) % len(self.ranks), (rank + 1) % len(self.ranks)):
            self.after(self.rng.expovariate(50), self._notices, peer)

    def vanishes(self, host):
        ranks = [rank_spec.rank for rank_spec in self.rank_specs if rank_spec.host == host]
        self._alive -= set(ranks)
        for rank in ranks:
            self.disconnects(rank)
        seconds = self.rng.choice([0.05, 20]) if self._known else 0.05  # by end of file, or by silence
        self.after(seconds, lambda: self.verdict.lose(ranks, "node_lost", "gone", self.now))
        return ranks

    def play(self):
        verdict = self.verdict
        while self._events or verdict.deadline < math.inf:
            assert self.now < 100, "the verdict never comes to rest"
            if self._events and self._events[0][0] <= verdict.deadline:
                self.now, _, action, args = heapq.heappop(self._events)
                action(*args)
            else:
                self.now = verdict.deadline
                verdict.tick(self.now)
                assert verdict.deadline > self.now
            while verdict.orders:
                self.orders.append((self.now, order := verdict.orders.pop(0)))
                for rank in self.ranks:
                    self.after(self.rng.uniform(0, 0.05), self._obeys, rank, order)
        [self.decided] = [when for when, order in self.orders if isinstance(order, m.Stop)]
        assert not self._alive
        return verdict.ending

    def _notices(self, rank):
        if rank not in self.communicating:
            return
        way = self.rng.randrange(3)
        if not self._known:
            if way:
                self.raises(rank, "ConnectionResetError: [Errno 104] Connection reset by peer")
            else:
                self.exits(rank, None, signal.SIGPIPE)
        elif way == 0:
            self.exits(rank, None, signal.SIGABRT, f"terminate called\n  what(): {LOST}")
        elif way == 1:
            self.exits(rank, 1, None, f'Traceback\n  File "t.py", line 1\n    barrier()\n{LOST}\n')
        else:
            self.raises(rank, LOST, "lost")

    def _obeys(self, rank, order):
        if isinstance(order, m.GetStack) and rank in self._alive:
            place = Frame("t.py", 1 if rank in self.communicating else 2, "main", "")
            self.say(m.Stack(rank, "answered", [place], self.handling.get(rank)))
        elif isinstance(order, m.Release) and order.rank in (rank, None) and rank in self._held:
            self.exits(rank, self._held[rank])
        elif isinstance(order, m.Stop):
            if self.rng.random() < 0.2 and rank not in self._held:
                self.raises(rank, "OSError: cannot save")
            self.exits(rank, *((self._held[rank], None) if rank in self._held else (None, order.signal)))


def strike(world, fault, rank):
    """Plans the fault, and returns the exit status, kind and ranks that it should get."""
    if fault == "exception":
        world.after(1, world.raises, rank, "ValueError: bad batch")
        return 1, "exception", [rank]
    if fault == "slow finally":
        world.handling[rank] = m.Failed(rank, "exception", 1, "ValueError: bad batch", "trace\n")
        world.after(1, world.disconnects, rank)
        world.after(1 + world.rng.choice([0.5, 4, 5, 60]), world.raises, rank, "ValueError: bad batch")
        return 1, "exception", [rank]
    if fault == "node":
        host = world.rank_specs[rank].host
        world.after(1, world.vanishes, host)
        return 125, "node_lost", [rank_spec.rank for rank_spec in world.rank_specs if rank_spec.host == host]
    if fault == "hang":
        world.communicating.discard(rank)
        world.after(1, world.raises, (rank + 1) % len(world.ranks), WAITED, "timeout")
        return 1, "hang", [rank]
    code, number, expected = {
        "exit": (7, None, (7, "exit")),
        "kill": (None, signal.SIGKILL, (137, "signal")),
        "abort": (None, signal.SIGABRT, (134, "signal")),
        "leave": (0, None, (1, "left_early")),
    }[fault]
    world.after(1, world.exits, rank, code, number)
    return *expected, [rank]


def blamed(ending):
    return [(cause.kind, cause.ranks) for cause in ending.causes]


@pytest.mark.parametrize(
    ("fault", "known"),
    [
        *(
            (fault, True)
            for fault in ("exception", "slow finally", "exit", "kill", "abort", "leave", "node", "hang")
        ),
        *((fault, False) for fault in ("exception", "exit", "kill", "abort", "node")),
    ],
)
def test_the_culprit_alone_is_blamed_in_whatever_order_the_news_arrives(fault, known):
    for seed in SEEDS:
        world = World(seed, known=known)
        code, kind, ranks = strike(world, fault, world.rng.choice(world.ranks))
        ending = world.play()
        assert (ending.exit_code, blamed(ending)) == (code, [(kind, ranks)]), f"seed {seed}"
        assert ending.causes[0].host == world.rank_specs[ranks[0]].host
        if fault in ("exception", "exit", "kill", "abort"):
            assert world.decided < 2, f"seed {seed}"


def test_identical_failures_are_grouped_and_independent_ones_listed():
    for seed in SEEDS:
        world, groups = World(seed), {}
        for rank in world.rng.sample(world.ranks, world.rng.randint(1, len(world.ranks))):
            message = world.rng.choice(["ValueError: a", "KeyError: b", "ConnectionError: no dataset"])
            groups.setdefault(message, set()).add(rank)
            world.after(world.rng.uniform(1, 1.3), world.raises, rank, message)
        assert {cause.message: set(cause.ranks) for cause in world.play().causes} == groups, f"seed {seed}"


def test_ranks_that_all_finish_are_a_success():
    for seed in SEEDS:
        world = World(seed)
        world.communicating.clear()
        for rank in world.ranks:
            world.after(world.rng.uniform(0, 60), world.exits, rank, 0)
        assert world.play()[:3] == ("ok", 0, []), f"seed {seed}"


def test_a_lost_connection_with_no_culprit_is_said_to_be_unknown():
    for seed in SEEDS:
        world = World(seed)
        world.after(1, world.raises, world.rng.choice(world.ranks), LOST, "lost")
        assert [cause.kind for cause in world.play().causes] == ["unknown"], f"seed {seed}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_blames_nobody_even_if_it_reached_some_ranks_first(number):
    for seed in SEEDS:
        world = World(seed)
        for rank in world.rng.sample(world.ranks, world.rng.randrange(len(world.ranks) // 2)):
            world.after(world.rng.uniform(0.9, 1.1), world.exits, rank, None, number)
        world.after(0.9, world.communicating.clear)
        world.after(1, world.verdict.interrupt, number)
        assert world.play()[:3] == ("interrupted", 128 + number, []), f"seed {seed}"


def test_a_timeout_says_where_every_rank_was():
    for seed in SEEDS:
        world = World(seed)
        world.communicating.discard(stray := world.rng.choice(world.ranks))
        world.after(9, world.verdict.expire, 9)
        ending = world.play()
        assert ending[:2] == ("timeout", 124) and world.decided < 10
        rest = [rank for rank in world.ranks if rank != stray]
        assert sorted(blamed(ending)) == sorted([("hang", [stray]), ("hang", rest)]), f"seed {seed}"


def test_any_mixture_of_events_ends_in_one_consistent_verdict():
    faults = ["exception", "slow finally", "exit", "kill", "abort", "leave", "node", "hang"]
    for seed in range(1000):
        world = World(seed, known=seed % 3 > 0, must_return=seed % 5 == 0)
        rng, verdict = world.rng, world.verdict
        for _ in range(rng.randrange(4)):
            strike(world, rng.choice(faults), rng.choice(world.ranks))
        if rng.random() < 0.3:
            world.after(rng.uniform(0, 8), verdict.interrupt, signal.SIGTERM)
        world.after(limit := rng.choice([rng.uniform(0, 8), 30]), verdict.expire, limit)
        ending = world.play()
        named = [rank for cause in ending.causes for rank in cause.ranks]
        assert len(named) == len(set(named)), f"seed {seed}"
        assert (ending.exit_code == 0) == (ending.status == "ok"), f"seed {seed}"
        assert named or ending.status in ("ok", "interrupted", "timeout"), f"seed {seed}"
        assert not any("cannot save" in cause.message for cause in ending.causes), f"seed {seed}"


def test_it_passes_through_the_phases_of_its_table():
    verdict = Verdict(rank_specs_of(numbered([("here", 3, ())])))
    phases = []
    for step in (
        lambda: [verdict.hear(m.Started(rank, 100 + rank), 0) for rank in range(3)],
        lambda: verdict.hear(m.Failed(0, "exception", 1, "closed by peer", "", "lost"), 1),
        lambda: verdict.tick(verdict.deadline),
        lambda: verdict.hear(m.Failed(1, "exception", 1, "ValueError", ""), 7),
        lambda: verdict.tick(verdict.deadline),
    ):
        step()
        phases.append(verdict.phase.name)
    assert phases == ["RUNNING", "SUSPECTING", "LOOKING", "GATHERING", "DECIDED"]
    assert [cause.ranks for cause in verdict.ending.causes] == [[1]]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
@pytest.mark.parametrize("is_signalled_too", [True, False])
def test_ranks_that_all_die_of_a_signal_are_blamed_unless_the_launchers_turn_comes_next(
    is_signalled_too, number
):
    verdict = Verdict(rank_specs_of(numbered([("node", 2, ())])))
    for rank in range(2):
        verdict.hear(m.Exited(rank, None, number), 0.0)
    assert verdict.ending is None
    if is_signalled_too:
        verdict.interrupt(number)
    verdict.tick(verdict.deadline)
    expected = ("interrupted", 128 + number, 0) if is_signalled_too else ("failed", 128 + number, 1)
    assert (verdict.ending.status, verdict.ending.exit_code, len(verdict.ending.causes)) == expected


@pytest.mark.parametrize("then", ["they finish", "they need it", "time runs out"])
def test_in_a_job_that_outlives_its_ranks_a_death_counts_only_later(then):
    for seed in SEEDS:
        world = World(seed, outlives_ranks=True)
        world.after(1, world.exits, dead := world.rng.choice(world.ranks), None, signal.SIGKILL)
        if then != "they need it":
            world.communicating.clear()
        if then == "time runs out":
            world.after(30, world.verdict.expire, 30)
        for rank in world.ranks if then != "time runs out" else ():
            world.after(30, world.exits, rank, 0)
        assert blamed(world.play()) == [("signal", [dead])], f"seed {seed}"
        assert then == "they need it" or world.decided >= 30, f"seed {seed}"
