"""Only those who know the job's secret get through the socket at which agents dial back."""

import socket
import threading

import pytest

from rankrun._agent.remote import dial_back
from rankrun._transport import door as door_module
from rankrun._transport.door import Door
from rankrun._wire import secret
from rankrun._wire.frames import frames
from rankrun._wire.loop import Loop
from rankrun._wire.presence import Beat


class Host:
    """A door for two agents, with its loop in a thread."""

    def __init__(self):
        self.loop, self.heard, self.closed = Loop(), [], threading.Event()
        self.channels = {}
        self.door = Door(self.loop, 2, ["127.0.0.1"], self.admit)
        self.thread = threading.Thread(target=self.loop.run)
        self.thread.start()

    def admit(self, node, channel):
        self.channels[node] = channel
        channel.listen(lambda message, _: self.heard.append(message), self.on_close)

    def on_close(self, why):
        self.heard.append(why)
        self.closed.set()

    def call(self):
        sock = socket.create_connection(("127.0.0.1", self.door.ticket.port), timeout=10)
        return sock, sock.recv(secret.SIZE, socket.MSG_WAITALL)

    def enter(self, node, key=None):
        """The socket and the session, which is None if the door was shut."""
        sock, challenge = self.call()
        session = secret.answer(key or self.door.ticket.secret, challenge, node)
        sock.sendall(session.claim)
        return sock, session if session.is_driver(sock.recv(secret.SIZE)) else None

    def admits(self, node, key=None):
        sock, session = self.enter(node, key)
        sock.close()
        return session is not None


@pytest.fixture
def host():
    running = Host()
    yield running
    running.loop.post(running.loop.stop)
    running.thread.join(10)
    for part in (running.door, *running.channels.values(), running.loop):
        part.close()


def test_each_agent_gets_in_once_and_then_the_port_closes(host):
    assert [host.admits(node) for node in (1, 1, 2)] == [True, False, False]
    assert host.admits(0)
    host.loop.post(host.loop.stop)
    host.thread.join(10)
    with pytest.raises(ConnectionRefusedError):
        host.call()


def test_a_wrong_secret_or_a_replayed_claim_is_dropped(host):
    assert not host.admits(0, b"x" * secret.SIZE)
    (first, challenge), (second, _) = host.call(), host.call()
    with first, second:
        second.sendall(secret.answer(host.door.ticket.secret, challenge, 0).claim)
        assert second.recv(1) == b""
    assert host.admits(0)


def test_a_stalled_caller_is_dropped_at_the_deadline(host, monkeypatch):
    monkeypatch.setattr(door_module, "PROOF_TIME", 0.1)
    with host.call()[0] as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n")
        assert sock.recv(1) == b""


def test_many_stalled_callers_do_not_keep_an_agent_out(host):
    stalled = [host.call()[0] for _ in range(door_module.MAX_STRANGERS + 20)]
    assert host.admits(0)
    assert stalled[0].recv(1) == b""
    for sock in stalled:
        sock.close()


def test_a_repeated_frame_ends_the_connection(host):
    sock, session = host.enter(0)
    [frame] = frames(Beat(1))
    with sock:
        sock.sendall((frame + session.agent_seals[0](frame)) * 2)
        assert host.closed.wait(10)
    assert host.heard == [Beat(1), "a frame failed authentication"]


def test_an_agent_leaves_a_driver_that_lacks_the_secret(monkeypatch):
    def pretend():
        with server.accept()[0] as sock:
            sock.sendall(bytes(secret.SIZE))
            sock.sendall(sock.recv(secret.CLAIM_SIZE, socket.MSG_WAITALL)[-secret.SIZE :])

    with socket.create_server(("127.0.0.1", 0)) as server:
        ticket = secret.Ticket(b"k" * secret.SIZE, server.getsockname()[1], ["127.0.0.1"])
        monkeypatch.setenv(secret.TICKET_VARIABLE, ticket.written())
        thread = threading.Thread(target=pretend)
        thread.start()
        with pytest.raises(SystemExit, match=f"could not connect back to rankrun at port {ticket.port}"):
            dial_back(0)
        thread.join(10)
