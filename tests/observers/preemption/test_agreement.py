"""The driver's part in preemption, with no process."""

from signal import SIGINT, SIGTERM, SIGUSR1

from support.still_time import WatchedJob

from rankrun._driver.observing import AttemptEnded, Stopping
from rankrun._observers.preemption import messages as p
from rankrun._observers.preemption.driver import Preemption
from rankrun._wire.messages import Exited


def watched(*heard, **how):
    job = WatchedJob(3, **how)
    Preemption(job.view)
    job.hear(*heard)
    return job


def sent(job):
    """Named tuples of two types may be equal."""
    return [(type(message), *message) for message in job.sent]


def test_signals_mean_what_they_always_do_until_a_rank_polls_and_again_in_the_next_attempt():
    for job in (watched(), watched(p.Polling(0), AttemptEnded())):
        assert not job.observers.take_signal(SIGTERM) and not job.sent
    assert not watched(p.Polling(0)).observers.take_signal(SIGINT)


def test_the_call_after_the_highest_is_named_once_all_running_ranks_have_counted():
    job = watched(p.Polling(0), grace=7)
    assert job.observers.take_signal(SIGUSR1) and job.observers.take_signal(SIGTERM)
    job.hear(p.Counted(0, 5), p.Counted(1, 9))
    assert sent(job) == [(p.Count,)] and not job.observers.may_restart
    job.hear(Exited(2, 0, None))
    assert sent(job)[1:] == [(p.Decision, 10)] and not job.observers.cut_short_by
    job.hear(p.Heeded(0))
    job.loop.advance(7)
    assert (job.observers.cut_short_by, job.interrupts) == (SIGUSR1, [(SIGUSR1, 0)])


def test_the_grace_ends_with_the_attempt():
    job = watched(p.Polling(0), p.Warned(1, SIGTERM), AttemptEnded())
    job.loop.advance(1000)
    assert (sent(job), job.interrupts) == ([(p.Count,)], [])


def test_a_submitted_jobs_early_warning_is_kept_for_the_first_poll_of_any_attempt():
    job = watched(submitted=True)
    assert not job.observers.take_signal(SIGUSR1)
    job.hear(AttemptEnded(), p.Polling(0))
    assert sent(job) == [(p.Count,)]


def test_a_failing_job_takes_no_warning_and_its_sigterm_is_announced():
    job = watched(p.Polling(0))
    job.troubled = job.ranks[1].finished = True
    assert not job.observers.take_signal(SIGTERM)
    job.hear(Stopping(SIGTERM))
    assert sent(job) == [(p.Halt, 0), (p.Halt, 2)]


def test_a_joined_node_leaves_the_counting_to_its_coordinator():
    job = watched(p.Polling(0), decides=False)
    assert job.observers.take_signal(SIGTERM)
    assert (job.reported, job.sent) == ([p.Warned(0, SIGTERM)], [])
