"""A remote agent runs its loop once for the survey, and again for its jobs."""

import contextlib

from rankrun._wire.loop import Loop


def test_a_stopped_loop_runs_again_with_the_timers_that_are_left():
    rang = []
    with contextlib.closing(Loop()) as loop:
        last = loop.later(3600, lambda: rang.append("late"))
        for name in ("first", "second"):
            loop.later(0, lambda name=name: (rang.append(name), loop.stop()))
            loop.run()
    assert rang == ["first", "second"] and last.callback
