"""The loop's order of work. A remote agent runs it once for the survey, and again for its jobs."""

import contextlib
import socket

from rankrun._wire.loop import Loop


def test_a_stopped_loop_runs_again_with_the_timers_that_are_left():
    rang = []
    with contextlib.closing(Loop()) as loop:
        last = loop.later(3600, lambda: rang.append("late"))
        for name in ("first", "second"):
            loop.later(0, lambda name=name: (rang.append(name), loop.stop()))
            loop.run()
    assert rang == ["first", "second"] and last.callback


def test_what_a_callback_wrote_to_the_loop_itself_is_read_before_after_reading():
    loop, order = Loop(), []
    ours, theirs = socket.socketpair()

    def write():
        ours.send(b"word")
        loop.after_reading(lambda: (order.append("after"), loop.stop()))

    with ours, theirs:
        loop.on_readable(theirs.fileno(), lambda: order.append(theirs.recv(9)))
        loop.post(write)
        loop.run()
    loop.close()
    assert order == [b"word", "after"]
