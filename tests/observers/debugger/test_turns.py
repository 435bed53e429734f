"""Whose turn it is at the terminal, with a pseudo-terminal and no process."""

import os

import pytest
from support.still_time import WatchedJob

from rankrun._driver.observing import AttemptEnded
from rankrun._observers.debugger.driver import Debugging
from rankrun._observers.debugger.messages import Debugger
from rankrun._wire.messages import Exited


@pytest.fixture
def job():
    ours, theirs = os.openpty()
    job = WatchedJob(3)
    job.loop.on_readable, job.loop.close_fd = lambda fd, callback: None, os.close
    job.view.console.terminals, job.members.sync = [0, 0], lambda done: done()
    Debugging(job.view, os.ttyname(theirs))
    job.hear(*(Debugger(rank, "enter", "train.py:1") for rank in (2, 0, 1)))
    yield job
    job.hear(AttemptEnded())
    os.close(ours)
    os.close(theirs)


def granted(job):
    return [message.rank for message in job.sent if message.event == "granted"]


def test_ranks_take_turns_as_they_came_and_the_clock_stands_until_the_last_leaves(job):
    job.hear(Debugger(0, "leave"), Debugger(2, "leave"), Exited(0, 1, None))
    assert granted(job) == [2, 0, 1] and job.view.clock.paused
    job.hear(Debugger(1, "leave"))
    assert not job.view.clock.paused


def test_a_rank_that_steps_keeps_its_turn_for_a_moment_only(job):
    job.hear(Debugger(2, "step"), Debugger(2, "enter"))
    job.loop.advance(10)
    assert granted(job) == [2, 2]
    job.hear(Debugger(2, "step"))
    job.loop.advance(10)
    assert granted(job) == [2, 2, 0]


def test_quitting_ends_the_job_and_nobody_else_gets_a_turn(job):
    job.hear(Debugger(2, "quit"))
    assert (job.concluded, granted(job), job.view.clock.paused) == (("interrupted", []), [2], False)
