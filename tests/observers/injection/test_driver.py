"""When faults fire, and what they make of an attempt's end, with no process."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest
from support.still_time import WatchedJob

from rankrun._driver.evidence import Blame
from rankrun._driver.observing import AttemptBegan, Stopping
from rankrun._driver.verdict import Ending
from rankrun._model.report import Cause
from rankrun._observers.injection.driver import Injection
from rankrun._observers.injection.messages import AtFault, Passing
from rankrun._wire.messages import Started

OK = Ending("ok", 0, [])


def injected(*faults, **options):
    job = WatchedJob(3, inject=faults, **options)
    job.signals = []
    job.signal = job.signals.append
    Injection(job.view)
    job.hear(AttemptBegan(0))
    return job


def at(step, *ranks):
    return [AtFault(rank, "step", step, []) for rank in ranks]


def answers(job):
    return [(answer.rank, answer.fires) for answer in job.sent]


def settled(job, ending):
    [reviewer] = job.observers.reviewers
    return reviewer.settle(reviewer.revise(ending))


def killed(*ranks):
    return Ending("failed", 137, [Blame(Cause([*ranks], "here", "was killed by SIGKILL", "", "signal"))])


@pytest.mark.parametrize("decides", [True, False])
def test_only_the_first_attempt_is_told_of_faults(decides):
    job = injected("kill:rank=1,step=5", "hang:rank=0,step=2", decides=decides)
    assert job.observers.variables == {"RANKRUN_INJECT": "kill:rank=1,step=5 hang:rank=0,step=2"}
    job.hear(AttemptBegan(1))
    assert job.observers.variables == {"RANKRUN_INJECT": ""}


def test_the_faults_of_one_step_fire_together_and_once():
    job = injected("kill:rank=0,step=5", "kill:rank=2,step=5")
    job.hear(*at(5, 2))
    assert answers(job) == []
    job.hear(*at(5, 0, 0))
    job.loop.advance(60)
    assert answers(job) == [(2, True), (0, True), (0, False)]


def test_a_rank_is_not_held_for_ever_for_one_that_may_need_it():
    job = injected("kill:rank=0,step=5", "kill:rank=2,step=5")
    job.hear(*at(5, 2))
    job.loop.advance(60)
    assert answers(job) == [(2, True)]
    job.hear(*at(5, 0))
    assert answers(job) == [(2, True), (0, True)]


@pytest.mark.parametrize(("submitted", "number"), [(False, SIGTERM), (True, SIGUSR1)])
def test_a_preemption_comes_when_all_ranks_are_in_its_step(submitted, number):
    job = injected("preempt:rank=1,step=5", submitted=submitted)
    job.hear(*at(5, 1, 0))
    assert job.signals == []
    job.hear(*at(5, 2))
    assert job.signals == [number] and answers(job) == [(1, True), (0, False), (2, False)]


def test_ranks_that_a_preemption_stops_get_the_signal_before_they_go_on():
    job = injected("preempt:rank=1,step=5")
    job.signal = lambda _: setattr(job, "troubled", True)
    job.hear(*at(5, 0, 1, 2))
    job.loop.advance(60)
    job.hear(Stopping(SIGTERM))
    assert answers(job) == []
    job.loop.advance(0)
    assert len(answers(job)) == 3


def test_only_an_injected_kill_is_called_so():
    job = injected("kill:rank=1,step=5")
    job.hear(*at(5, 1))
    assert [(cause.ranks, cause.message) for cause in settled(job, killed(1, 2)).causes] == [
        ([1], "was killed by SIGKILL, injected as kill:rank=1,step=5"),
        ([2], "was killed by SIGKILL"),
    ]
    assert job.observers.may_restart
    assert settled(job, killed(1)) == killed(1) and settled(job, OK) == OK  # of later attempts


@pytest.mark.parametrize(
    ("ending", "submitted", "status", "kinds"),
    [
        (OK, False, "error", ["unfired"]),
        (killed(2), False, "failed", ["signal", "unfired"]),
        (Ending("interrupted", 128 + SIGINT, []), True, "interrupted", []),
        (Ending("interrupted", 128 + SIGUSR1, []), True, "error", ["unfired"]),
    ],
)
def test_no_job_passes_or_goes_on_with_a_fault_that_did_not_fire(ending, submitted, status, kinds):
    job = injected("kill:rank=1,step=5", submitted=submitted)
    job.hear(Passing(1, "step", 2), Passing(1, "step", 3), Passing(1, "collective", 9))
    ending = settled(job, ending)
    assert (ending.status, [cause.kind for cause in ending.causes]) == (status, kinds)
    assert not job.observers.may_restart
    if kinds:
        assert ending.causes[-1].message == "came only as far as step 3, so kill:rank=1,step=5 never fired"
    else:
        assert ending.remark == "kill:rank=1,step=5 had not fired."


def test_a_rank_that_turns_out_to_be_missing_ends_the_job_at_once():
    job = injected("kill:rank=3,step=5")
    job.hear(Started(0, 7))
    assert job.concluded == ("error", [[]]) and not job.observers.may_restart
