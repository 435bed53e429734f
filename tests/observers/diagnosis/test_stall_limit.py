"""When --hang-timeout ends a job and whom it blames, with no process."""

from support.still_time import WatchedJob

from rankrun._model.frame import Frame
from rankrun._observers.diagnosis.messages import Patience, Stalled
from rankrun._observers.diagnosis.stalls import StallWatcher
from rankrun._wire.messages import GetStack, Stack

MEETING, ASLEEP = ([Frame("train.py", line, "main", "")] for line in (5, 3))


def looks(job):
    return sum(isinstance(message, GetStack) for message in job.sent)


def test_a_rank_that_came_late_to_the_store_is_not_blamed_with_the_one_that_never_came():
    job = WatchedJob(3, hang_timeout=10)
    StallWatcher(job.view)
    job.loop.advance(10)
    job.ranks[0].joining = job.ranks[1].joining = True
    job.hear(Stalled(0, 10, "init_process_group"))
    job.loop.advance(1)
    job.hear(*(Stack(rank, "answered", frames) for rank, frames in enumerate([MEETING, MEETING, ASLEEP])))
    assert job.concluded == ("timeout", [[2], [0, 1]])


def test_the_limit_counts_from_the_end_of_a_ranks_patience():
    job = WatchedJob(2, hang_timeout=10)
    StallWatcher(job.view).excuse(Patience(1, 30))
    job.loop.advance(10)
    job.hear(Stalled(0, 10, "barrier"))
    job.loop.advance(29)
    assert looks(job) == 0
    job.loop.advance(2)
    assert looks(job) == 1
