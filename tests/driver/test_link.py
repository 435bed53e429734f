"""A line's heartbeats and vetting, over a stand-in for its channel and on a test's clock."""

from types import SimpleNamespace

import pytest
from support.still_time import StillLoop

from rankrun._driver.link import Link, Lost
from rankrun._wire.messages import Started, Stop
from rankrun._wire.presence import Beat, Hello


@pytest.fixture
def line():
    line = SimpleNamespace(loop=StillLoop(), sent=[], told=[], closed=False, heard=0.0)
    line.send = lambda message, payload: line.sent.append(message)
    line.close = lambda: setattr(line, "closed", True)

    def listen(on_message, on_close):
        def receive(message):
            line.heard = line.loop.now()
            on_message(message, b"")

        line.receive = receive

    line.listen, line.link = listen, Link(line.loop, "node", 16)
    line.link.listener = lambda link, message, payload: line.told.append(type(message))
    line.link.attach(line, lambda why: None)
    assert not line.link.up
    line.receive(Hello("1", "node", "3"))
    return line


def test_a_node_is_lost_once_and_only_after_a_whole_lease_of_silence(line):
    line.loop.advance(15)
    line.receive(Beat(16))
    line.loop.advance(15)
    assert line.link.up and line.link.overdue and set(line.sent) == {Beat(16)}
    line.loop.advance(100)
    assert line.told == [Hello, Lost] and line.closed and "silent for 16 s" in line.link.lost


def test_a_node_that_is_being_suspended_is_excused_until_it_beats_again(line):
    line.receive(Beat(0, suspending=True))
    line.loop.advance(1000)
    assert line.link.up and not line.link.overdue
    line.receive(Beat(16))
    line.loop.advance(20)
    assert line.link.lost


def test_time_in_which_this_end_was_suspended_does_not_count(line):
    line.link.suspend()
    line.loop.advance(1000)
    assert line.sent[-1] == Beat(0)
    line.link.resume()
    line.loop.advance(15)
    assert line.link.up


def test_a_message_that_goes_the_wrong_way_ends_the_line(line):
    line.receive(Started(0, 1))
    line.receive(Stop(15, 0))
    assert line.told == [Hello, Started, Lost] and "Stop message" in line.link.lost


def test_closing_it_tells_nobody(line):
    line.link.close()
    line.loop.advance(100)
    assert line.told == [Hello] and not line.link.up
