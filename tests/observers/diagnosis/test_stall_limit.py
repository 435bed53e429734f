"""When --hang-timeout ends a job and whom it blames, with no process."""

from support.still_time import WatchedJob

from rankrun._model.frame import Frame
from rankrun._observers.diagnosis.collector import Collector
from rankrun._observers.diagnosis.messages import AskRecord, Patience, Record, Stalled
from rankrun._observers.diagnosis.stalls import StallWatcher
from rankrun._wire.messages import GetStack, Stack

MEETING, ASLEEP = ([Frame("train.py", line, "main", "")] for line in (5, 3))


def watch(job):
    """Ranks have no groups, and say so at once."""
    collector = Collector(job.view, {})

    def send(message):
        job.sent.append(message)
        for rank in job.ranks if isinstance(message, AskRecord) else ():
            collector.hear(Record(rank, message.round))

    job.members.send = send
    return StallWatcher(job.view, collector)


def looks(job):
    return sum(message == GetStack(force=True) for message in job.sent)


def test_a_rank_that_came_late_to_the_store_is_not_blamed_with_the_one_that_never_came():
    job = WatchedJob(3, hang_timeout=10)
    watch(job)
    job.loop.advance(10)
    job.ranks[0].joining = job.ranks[1].joining = True
    job.hear(Stalled(0, 10, "init_process_group"))
    job.loop.advance(1)
    job.hear(*(Stack(rank, "answered", frames) for rank, frames in enumerate([MEETING, MEETING, ASLEEP])))
    assert job.concluded == ("timeout", [[2], [0, 1]])


def test_the_limit_counts_from_the_end_of_a_ranks_patience():
    job = WatchedJob(2, hang_timeout=10)
    watch(job).excuse(Patience(1, 30))
    job.loop.advance(10)
    job.hear(Stalled(0, 10, "barrier"))
    job.loop.advance(29)
    assert looks(job) == 0
    job.loop.advance(4)  # the look for a note, which nobody answers, comes first
    assert looks(job) == 1
