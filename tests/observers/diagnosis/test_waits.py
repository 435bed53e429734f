"""The wait-for analysis, against a simulator of ranks whose fate is known by running them to the end."""

import random

import pytest

from rankrun._observers.diagnosis import waits
from rankrun._observers.diagnosis.messages import Probed, Wait
from rankrun._rank.shims.c10d import ranges

EVERYONE = ("barrier", "all_reduce", "all_gather")
ROOTED = ("broadcast", "gather")


class Simulator:
    """A program is a list of (operation, group, peer or root, whether it is asynchronous)."""

    def __init__(self, groups, programs, rng):
        self.groups, self.programs, self.rng = groups, programs, rng
        self.position = [0] * len(programs)
        self.begun = [{name: [] for name in groups if rank in groups[name]} for rank in range(len(programs))]
        self.messages = [[] for _ in programs]
        self.pending = [[] for _ in programs]
        self.awaited = [[] for _ in programs]  # those of the pending ones that keep the rank from going on

    def step(self):
        moves = [
            (self.advance, rank) for rank in self.ranks() if not self.awaited[rank] and not self.done(rank)
        ]
        moves += [
            (self.end, r, wait) for r in self.ranks() for wait in self.pending[r] if self.can_end(r, wait)
        ]
        if moves:
            move, *arguments = self.rng.choice(moves)
            move(*arguments)
        return bool(moves)

    def ranks(self):
        return range(len(self.programs))

    def done(self, rank):
        return self.position[rank] == len(self.programs[rank]) and not self.awaited[rank]

    def advance(self, rank):
        operation, group, peer, asynchronous = self.programs[rank][self.position[rank]]
        self.position[rank] += 1
        if operation == "wait":
            self.awaited[rank] = self.pending[rank][:1]
        elif operation != "work":
            history = self.messages[rank] if operation in ("send", "recv") else self.begun[rank][group]
            history.append((operation, peer))
            number = 0 if history is self.messages[rank] else len(history)
            wait = Wait(operation, group, ranges(self.groups[group]), number, peer)
            self.pending[rank].append(wait)
            self.awaited[rank] = [] if asynchronous else [wait]

    def partners(self, rank, wait):
        """As few as any real algorithm could do with."""
        if wait.operation in EVERYONE or (wait.operation, wait.peer) == ("gather", rank):
            return self.groups[wait.group]
        return [wait.peer]

    def can_end(self, rank, wait):
        if wait.operation in ("send", "recv"):
            opposite = "recv" if wait.operation == "send" else "send"
            own = self.messages[rank].count((wait.operation, wait.peer))
            return self.messages[wait.peer].count((opposite, rank)) >= own
        return all(
            self.begun[other][wait.group][wait.number - 1 : wait.number] == [(wait.operation, wait.peer)]
            for other in self.partners(rank, wait)
        )

    def end(self, rank, wait):
        self.pending[rank].remove(wait)
        self.awaited[rank] = [one for one in self.awaited[rank] if one != wait]

    def proof(self, exact=False):
        """Unless exact, some ranks are silent or in doubt, and some counts are only upper bounds."""
        in_flight = {
            self.rng.choice([rank, *self.partners(rank, wait)])
            for rank in self.ranks()
            for wait in self.pending[rank]
            if self.can_end(rank, wait)
        }
        reports = {}
        for rank in self.ranks():
            luck = 1 if exact else self.rng.random()
            entered = {name: len(ops) + (luck < 0.2) for name, ops in self.begun[rank].items()}
            blocked = list(self.pending[rank]) if self.awaited[rank] else None
            if luck > 0.05:
                doubt = "has a thread" if luck < 0.1 else ""
                reports[rank] = Probed(rank, 0, blocked, entered, doubt, rank not in in_flight)
        return waits.prove(reports, set(filter(self.done, self.ranks())))


def random_job(seed, operations, faults):
    """A correct job, with some steps then dropped, swapped or changed."""
    rng = random.Random(seed)
    size = rng.randint(2, 6)
    groups = {"0": list(range(size))}
    groups |= {str(name): sorted(rng.sample(range(size), rng.randint(2, size))) for name in (1, 2, 3)}
    programs = [[] for _ in range(size)]
    for _ in range(rng.randint(2, 10)):
        operation, group = rng.choice([*operations, "send", "work"]), rng.choice(list(groups))
        if operation == "work":
            programs[rng.randrange(size)] += [("work", None, None, False)] * rng.randint(1, 20)
        elif operation == "send":
            source, target = rng.sample(range(size), 2)
            programs[source].append(("send", "0", target, False))
            programs[target].append(("recv", "0", source, False))
        else:
            root = rng.choice(groups[group]) if operation in ROOTED else None
            for rank in groups[group]:
                programs[rank].append((operation, group, root, faults != 1 and rng.random() < 0.3))
                programs[rank] += [("wait", None, None, False)] * (rng.random() < 0.2)
    for program in [program for program in rng.choices(programs, k=faults) if program]:
        if not program:
            continue
        step = program.pop(rng.randrange(len(program)))
        if step[0] in EVERYONE and rng.random() < 0.3:
            step = (rng.choice(EVERYONE), *step[1:])
        if rng.random() < 0.7:
            program.insert(rng.randint(0, len(program)), step)
    return Simulator(groups, programs, rng)


def test_a_rank_that_is_proven_stuck_never_moves_again():
    proofs = early = 0
    for seed in range(600):
        job, claims = random_job(seed, EVERYONE + ROOTED, faults=seed % 4), []
        while job.step():
            if proof := job.proof():
                claims += [(rank, job.position[rank], job.awaited[rank]) for rank in proof.stuck]
                assert all(map(job.done, proof.leavers))
        for rank, position, awaited in claims:
            assert (job.position[rank], job.awaited[rank]) == (position, awaited), f"seed {seed}"
        assert seed % 4 or all(map(job.done, job.ranks())), "a job without faults must finish"
        proofs += bool(claims)
        early += len(claims) > len(job.programs)
    assert proofs > 100 and early > 50, "the simulated jobs must often hang, while other ranks still move"


def test_a_job_at_a_standstill_is_proven_stuck_as_a_whole():
    hung = 0
    for seed in range(800):
        job = random_job(seed, EVERYONE, faults=1)
        while job.step():
            pass
        blocked = {rank for rank in job.ranks() if not job.done(rank)}
        proof = job.proof(exact=True)
        assert set(proof.stuck if proof else ()) == blocked, f"seed {seed}"
        hung += bool(blocked)
    assert hung > 150


def blocked_in(rank, operation, members, *, group="0", number=1, peer=None, shape="", drained=True, **others):
    wait = Wait(operation, group, ranges(members), number, peer, shape)
    return Probed(rank, 0, [wait], {group: number, **others}, "", drained)


def prove(*reports, finished=()):
    return waits.prove({report.rank: report for report in reports}, finished)


def test_ranks_that_agree_are_never_stuck_however_still_they_are():
    assert prove(*(blocked_in(rank, "all_reduce", range(3)) for rank in range(3))) is None
    assert prove(blocked_in(0, "send", [0, 1], peer=1), blocked_in(1, "recv", [0, 1], peer=0)) is None


def test_a_broadcast_may_end_without_a_member_that_waits_for_its_receiver():
    receiver = blocked_in(0, "broadcast", range(3), peer=1, pair=0)
    assert prove(receiver, blocked_in(2, "barrier", [0, 2], group="pair", **{"0": 0})) is None


@pytest.mark.parametrize("field, values", [("peer", (0, 1)), ("shape", ("float[1]", "float[2]"))])
def test_roots_and_shapes_that_differ_count_only_once_no_byte_is_under_way(field, values):
    def ranks(drained):
        return [blocked_in(r, "broadcast", [0, 1], drained=drained, **{field: values[r]}) for r in (0, 1)]

    assert prove(*ranks(drained=False)) is None
    assert set(prove(*ranks(drained=True)).stuck) == {0, 1}


def test_a_rank_that_finished_after_doing_its_part_is_not_blamed():
    waiter = blocked_in(0, "all_reduce", [0, 1])
    assert prove(waiter, Probed(1, entered={"0": 1}), finished={1}) is None
    assert prove(waiter, Probed(1, entered={}), finished={1}) is None
    assert prove(waiter, Probed(1, entered={"0": 0}), finished={1}).leavers == [1]


def test_thousands_of_ranks_in_a_chain_or_a_ring():
    size = 8192
    world = [[0, size, 1]]
    ring = [Probed(r, 0, [Wait("recv", "0", world, 0, (r + 1) % size)], {}, "", True) for r in range(size)]
    assert len(prove(*ring).stuck) == size
    assert prove(*ring[:-1]) is None


def test_ranges_hold_any_set_of_ranks_and_regular_ones_briefly():
    rng = random.Random(0)
    for _ in range(300):
        ranks = sorted(rng.sample(range(30), rng.randint(1, 20)))
        assert list(waits.members(Wait("", "", ranges(ranks), 0))) == ranks
    assert len(ranges(range(3, 8192, 8))) == 1
