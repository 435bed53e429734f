"""Which trials the doctor chooses and whom it names, on made-up machines of sizes that no test can start."""

import itertools

import pytest

from rankrun._cli.doctor import layout
from rankrun._cli.doctor.findings import problems_of
from rankrun._cli.doctor.rounds import NO_IB, NO_P2P, Equipment, Examination
from rankrun._cli.doctor.trials import TrialResult

HANGS = None


class Machines:
    """`link(a, b, switch)` gives a speed in GB/s, or HANGS. A group is as good as its worst link."""

    def __init__(self, gpus, link=lambda a, b, switch: 100):
        self._link, self.rounds, self.hung_rounds = link, [], 0
        self.hosts = [f"n{node}" for node in range(len(gpus))]
        self.exam = Examination([Equipment(tuple(range(count)), "X") for count in gpus], self._play)
        self.exam.run()
        self.problems = list(problems_of(self.exam, self.hosts))
        self.named = {one.subject.partition(" (")[0]: one.text.partition(". ")[0] for one in self.problems}

    def text(self):
        return layout.as_text(
            {host: {"node": host} for host in self.hosts}, self.problems, self.exam, self.hosts
        )

    def _play(self, trials, patience):
        ends = [end for trial in trials for end in trial.ends]
        assert len(ends) == len(set(ends))
        self.rounds.append(trials)
        results = [self._result(trial) for trial in trials]
        self.hung_rounds += any(result.error for result in results)
        return results

    def _result(self, trial):
        speeds = [self._link(a, b, trial.switch) for a, b in itertools.combinations(trial.ends, 2)]
        return TrialResult(error="it hung") if HANGS in speeds else TrialResult(min(speeds, default=0) * 1e9)


@pytest.mark.parametrize("gpus", [0, 1, 3, 8])
@pytest.mark.parametrize("nodes", [1, 2, 3, 8, 9, 65])
def test_healthy_machines_have_every_gpu_tried_in_few_rounds(nodes, gpus):
    found = Machines([gpus] * nodes)
    between = [pair for pair in found.exam.links if pair[0].node != pair[1].node]
    assert len(found.exam.links) - len(between) == nodes * gpus * (gpus - 1) // 2
    assert len({end for pair in between for end in pair}) == (nodes > 1) * nodes * max(gpus, 1)
    if nodes <= 8:
        assert len({(a.node, b.node) for a, b in between}) == nodes * (nodes - 1) // 2
    assert [len(ends) for ends in found.exam.together] == [nodes * max(gpus, 1)]
    assert not found.problems and len(found.rounds) <= 25 and len(found.text().splitlines()) <= 33


@pytest.mark.parametrize("speed", [HANGS, 20])
@pytest.mark.parametrize("nodes", [3, 4, 33])
@pytest.mark.parametrize(
    ("subject", "where", "bad"),
    [
        ("n1", "to other nodes", lambda a, b: a.node != b.node and 1 in (a.node, b.node)),
        ("n1 GPU 5", "to other nodes", lambda a, b: a.node != b.node and (1, 5) in (a, b)),
        ("n1 GPU 5", "within the node", lambda a, b: a.node == b.node and (1, 5) in (a, b)),
        ("n1", "within the node", lambda a, b: a.node == b.node == 1),
        ("n1 GPU 2 to GPU 5", "", lambda a, b: (a, b) == ((1, 2), (1, 5))),
    ],
    ids=["node's network", "network card", "GPU's bus", "node's bus", "one link"],
)
def test_the_smallest_part_that_explains_the_bad_links_is_named(subject, where, bad, nodes, speed):
    found = Machines([8] * nodes, lambda a, b, switch: speed if bad(a, b) else 100)
    what = f"its links {where} are" if where else "the link is"
    assert found.named == {subject: f"{what} {'slow' if speed else 'broken'}"}
    assert found.problems[0].hosts == ["n1"]
    assert all(tried.speed for tried in found.exam.together.values())


def test_a_node_without_peer_to_peer_is_named_after_two_hangs_and_still_measured():
    found = Machines([8], lambda a, b, switch: 10 if switch == NO_P2P else HANGS)
    assert found.named == {"n0": "on its links within the node, NCCL works only without peer-to-peer"}
    assert [tried.speed for tried in found.exam.links.values()] == [10e9] * 28
    assert found.hung_rounds == 2


def test_both_switches_may_be_needed():
    found = Machines([2, 2], lambda a, b, switch: 9 if (NO_P2P, NO_IB)[a.node != b.node] in switch else HANGS)
    assert "together: 9.0 GB/s, with NCCL_IB_DISABLE=1, with NCCL_P2P_DISABLE=1" in found.text()
    assert "n0, n1: on its links to other nodes, NCCL works only without InfiniBand" in found.text()


def test_peer_to_peer_that_fails_only_in_a_larger_group_is_found():
    class Larger(Machines):
        def _result(self, trial):
            return (
                TrialResult(error="it hung") if len(trial.ends) > 2 and not trial.switch else TrialResult(1e9)
            )

    assert "fails on all together. NCCL works only without peer-to-peer" in Larger([4]).text()


def test_a_dead_network_is_given_up_and_reported_briefly():
    found = Machines([8] * 64, lambda a, b, switch: 100 if a.node == b.node else HANGS)
    assert found.hung_rounds == 4 and len(found.text().splitlines()) <= 35
    assert "n7 and 56 more: its links to other nodes are broken" in found.text()
    assert "192 more links were not tried" in found.text()


@pytest.mark.parametrize(
    "fast",
    [lambda a, b: a // 2 == b // 2, lambda a, b: a // 4 == b // 4 or a % 4 == b % 4],
    ids=["bridges", "cube"],
)
def test_the_way_that_a_machine_is_wired_is_no_fault(fast):
    assert not Machines([8], lambda a, b, switch: 100 if fast(a.gpu, b.gpu) else 10).problems


def test_links_that_were_slow_only_beside_others_are_no_fault():
    class Shared(Machines):
        def _result(self, trial):
            crowded = len(self.rounds[-1]) > 1 and trial.ends[0].gpu < 2
            return TrialResult(2e9 if crowded else 10e9)

    assert not Shared([8]).problems


def test_a_node_without_gpus_is_tried_with_gloo_and_hides_no_link_of_nccl():
    found = Machines([2, 2, 0], lambda a, b, switch: 1 if a.gpu is None else 100)
    assert not found.problems
    assert [[end.gpu for end in ends] for ends in found.exam.together] == [[0, 1, 0, 1], [None] * 3]
