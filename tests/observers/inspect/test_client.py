"""The asking end of ps, stacks and stop, against bytes that stand for a driver."""

import socket

import pytest

from rankrun._observers.inspect.client import _exchange
from rankrun._observers.inspect.requests import Answer, AskStacks
from rankrun._wire.frames import frames
from rankrun._wire.presence import Beat


def answered_with(*messages):
    client, driver = socket.socketpair()
    with client, driver:
        client.settimeout(10)
        driver.sendall(b"".join(frame for message in messages for frame in frames(message)))
        driver.shutdown(socket.SHUT_WR)
        return _exchange(client, AskStacks(False))


def test_heartbeats_ahead_of_the_answer_are_passed_over():
    assert answered_with(Beat(0), Beat(0), Answer(["a stack"])) == ["a stack"]


def test_heartbeats_alone_are_no_answer():
    with pytest.raises(ConnectionResetError):
        answered_with(Beat(0))
