"""The rules that compare records, and when a comparison ends a job or gives a note, with no process."""

import random

import pytest
from support.still_time import WatchedJob

from rankrun._driver import evidence
from rankrun._driver.verdict import Ending
from rankrun._model.frame import Frame
from rankrun._observers.diagnosis import blocks
from rankrun._observers.diagnosis.collector import Collector
from rankrun._observers.diagnosis.compare import Comparison
from rankrun._observers.diagnosis.driver import Diagnosis
from rankrun._observers.diagnosis.messages import (
    AskRecord,
    Collective,
    GroupRecord,
    LastCounts,
    Numbers,
    Record,
    Site,
    Stalled,
)
from rankrun._observers.diagnosis.stalls import StallWatcher
from rankrun._wire.messages import Done, Failed, GetStack, Stack

FORMS = [("barrier", ""), ("all_reduce", "float 8"), ("all_reduce", "float 9"), ("broadcast", "long 8")]
SUM, BARRIER = FORMS[1], FORMS[0]


def record(rank, forms, done, *, size=3, gap=0.1, **traits):
    """A rank that has begun these collectives, and has seen so many of them end."""
    made = [Collective(n, name, n > done, 0, its, its) for n, (name, its) in enumerate(forms, 1)]
    group = GroupRecord("0", "any", [[0, size, 1]], len(made), made, **{"raises": False} | traits)
    return Record(rank, 1, [group], [Site([])], [], Site([]), gap)


@pytest.mark.parametrize("seed", range(200))
def test_ranks_that_differ_only_in_how_far_they_are_never_disagree_and_an_odd_one_is_found(seed):
    rng = random.Random(seed)
    size, program = rng.randint(3, 9), rng.choices(FORMS, k=12)
    begun = [rng.randint(0, 12) for _ in range(size)]
    records = {r: record(r, program[:n], rng.randint(0, n), size=size) for r, n in enumerate(begun)}
    assert Comparison(records, size).mismatch() is None

    odd, step = rng.randrange(size), rng.randrange(12)
    own = [
        *program[:step],
        rng.choice([one for one in FORMS if one != program[step]]),
        *rng.choices(FORMS, k=3),
    ]
    records = {
        r: record(r, (own if r == odd else program)[: rng.randint(step + 1, 12)], step, size=size)
        for r in range(size)
    }
    found = Comparison(records, size).mismatch()
    assert (found.odd, found.sides[0].ranks, found.sides[0].wait.number) == ([odd], [odd], step + 1)


def test_a_difference_that_has_passed_is_none():
    records = {0: record(0, [SUM, SUM], 1), 1: record(1, [FORMS[2], SUM], 1), 2: record(2, [SUM], 1)}
    comparison = Comparison(records, 3)
    assert comparison.mismatch() is None and comparison.awaited() == {0: {2}, 1: {2}}


def test_two_ranks_are_a_tie():
    found = Comparison({0: record(0, [SUM], 0, size=2), 1: record(1, [BARRIER], 0, size=2)}, 2).mismatch()
    assert (found.odd, [side.ranks for side in found.sides]) == ([], [[0], [1]])


class Job(WatchedJob):
    """Its ranks answer at once."""

    def __init__(self, *records, **options):
        super().__init__(len(records), **options)
        self.records, self.line, self.questions = list(records), 5, 0
        self.collector, self.members.send = Collector(self.view, {}), self._answer
        StallWatcher(self.view, self.collector)
        self.loop.advance(100)

    def wait(self, ranks, seconds):
        self.hear(*(Stalled(rank, 1.5, "a collective") for rank in ranks))
        self.loop.advance(seconds - 1.5)

    def go_on(self):
        self.hear(*(Stalled(rank, 0) for rank in self.ranks))
        self.loop.advance(1)

    def _answer(self, question):
        self.questions += isinstance(question, AskRecord)
        for one in self.records:
            if isinstance(question, AskRecord) and not self.ranks[one.rank].finished:
                self.loop.later(0, lambda one=one: self.collector.hear(one._replace(round=question.round)))
            elif isinstance(question, GetStack):
                seen = Stack(one.rank, "answered", [Frame("train.py", self.line, "main", "")])
                self.loop.later(0, lambda seen=seen: self.hear(seen))


def test_a_mismatch_ends_the_job_once_all_its_ranks_wait():
    job = Job(record(0, [SUM], 0), record(1, [BARRIER], 0), record(2, [SUM], 0))
    job.wait([0, 2], 30)
    assert job.concluded is None and len(job.notes) == 1 and "differs: barrier on rank 1" in job.notes[0]
    job.wait([1], 2)
    assert job.concluded == ("deadlock", [[1], [0, 2]])


def test_it_waits_for_a_rank_that_could_change_the_majority():
    job = Job(record(0, [SUM], 0), record(1, [BARRIER], 0), record(2, [], 0))
    job.wait([0, 1], 30)
    assert job.concluded is None


def test_a_time_out_that_may_be_meant_leaves_it_at_a_note():
    job = Job(*(record(rank, [BARRIER if rank else SUM], 0, may_give_up=True) for rank in range(3)))
    job.wait([0, 1, 2], 10)
    assert job.concluded is None and len(job.notes) == 1


def test_on_deadlock_warn_gives_one_note():
    job = Job(*(record(rank, [BARRIER if rank else SUM], 0) for rank in range(3)), on_deadlock="warn")
    job.wait([0, 1, 2], 100)
    assert job.concluded is None and len(job.notes) == 1 and "--on-deadlock warn" in job.notes[0]


@pytest.mark.parametrize("raises, concluded", [(False, ("failed", [[1]])), (True, None)])
def test_a_wait_for_a_finished_rank_ends_the_job_unless_an_error_will(raises, concluded):
    job = Job(*(record(rank, [SUM] * (1 if rank == 1 else 2), 1, raises=raises) for rank in range(3)))
    job.collector.hear(job.records[1]._replace(round=0))
    job.ranks[1].finished = True
    job.hear(Done(1, 0, True))
    job.collector.hear(job.records[1])  # it still answers while it stays for its peers
    job.wait([0, 2], 5)
    assert job.concluded == concluded


def test_a_finished_rank_whose_record_says_nothing_is_not_taken_for_one_that_never_came():
    job = Job(record(0, [SUM], 0), Record(1), record(2, [SUM], 0))
    job.collector.hear(Record(1))
    job.ranks[1].finished = True
    job.wait([0, 2], 5)
    assert job.concluded is None


def test_counters_that_the_entries_refute_are_no_stall():
    job = Job(*(record(rank, [SUM], 1) for rank in range(3)), hang_timeout=3)
    job.wait([0, 1, 2], 20)
    assert (job.concluded, job.notes) == (None, [])


def straggling(gap):
    return Job(*(record(rank, [SUM] * (1 if rank == 1 else 2), 1, gap=gap) for rank in range(3)))


@pytest.mark.parametrize("gap, after", [(0.1, 9), (10, 30), (100, 60), (None, 60)])
def test_a_note_comes_once_the_wait_is_long_for_this_job(gap, after):
    job = straggling(gap)
    job.wait([0, 2], after - 1)
    assert job.notes == []
    job.loop.advance(1.5)
    assert len(job.notes) == 1 and "for rank 1" in job.notes[0]


def test_a_short_wait_for_a_slow_rank_costs_no_record():
    job = straggling(0.1)
    job.wait([0, 2], 8)
    job.go_on()
    assert job.questions == 0


def test_a_pause_that_recurs_gets_one_note_and_a_hang_at_its_place_another():
    job = straggling(0.1)
    for seconds in (100, 100, 150, 90):
        job.wait([0, 2], seconds)
        job.go_on()
    assert len(job.notes) == 1
    job.wait([0, 2], 500)
    assert len(job.notes) == 2


SOURCE = """\
first, quiet = rank == 0, False
def run():
    for batch in loader:
        if quiet:
            reduce()
        if first:
            save()
        else:
            rest()
"""


def test_loops_and_branches_are_found(tmp_path):
    (file := tmp_path / "train.py").write_text(SOURCE)

    def around(line, now=9):
        numbers = [Numbers(str(file), now, {"batch": 4})]
        return [block[1:] for block in blocks.around([Frame(str(file), line, "run", "")], numbers)]

    loop = (3, "", False, "", 4)
    assert around(5) == [loop, (4, "quiet", False, "", None)]
    assert around(7) == [loop, (6, "first", False, "rank", None)]
    assert around(9) == [loop, (6, "first", True, "rank", None)]
    assert around(9, now=1)[0] == (3, "", False, "", None)  # it has left the loop since


def test_an_aborting_ranks_record_outlasts_its_agents_empty_answer():
    job = WatchedJob(3)
    collector, last = Collector(job.view, {}), record(0, [SUM], 0)._replace(round=0, aborting=True)
    collector.hear(last)
    collector.ask(force=True)
    collector.hear(Record(0, 1))  # the rank's link has closed, and its end is not known yet
    assert collector.records == {0: last}


@pytest.mark.parametrize("first_to_finish", [[1], [2], [1, 2]])
def test_farewells_from_before_the_watch_began_tell_who_skipped_a_gather(first_to_finish):
    job = WatchedJob(3)
    Diagnosis(job.view)
    job.ranks[1].finished = job.ranks[2].finished = True
    job.hear(LastCounts(1, {"0": 2}), LastCounts(2, {"0": 1}), record(0, [BARRIER, ("gather", "float")], 1))
    blames = evidence.blames_of(evidence.left_early(first_to_finish, ""), list(job.ranks.values()))
    causes = job.observers.reviewers[0].revise(Ending("failed", 1, blames)).causes
    assert [(one.kind, one.ranks) for one in causes] == [("left_early", [2])]


def test_a_failed_ranks_record_outlasts_what_it_says_on_its_way_out():
    job, failed = (
        WatchedJob(3),
        Failed(0, "exception", 1, "RuntimeError: Connection closed by peer", "", "lost"),
    )
    collector, held = Collector(job.view, {}), record(0, [SUM], 0)._replace(round=1, handling=failed)
    collector.ask(force=True)
    collector.hear(held)
    job.ranks[0].failure = evidence.reported(failed)
    collector.ask(force=True)
    collector.hear(held._replace(round=2, handling=None))  # it has been released, and has left its handler
    assert (collector.records, collector.fresh) == ({0: held}, {0})
