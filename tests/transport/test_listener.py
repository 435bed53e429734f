"""Only those who know the job's secret get through the socket at which agents dial back."""

import contextlib
import hmac
import socket
import threading

import pytest
from support.waiting import until

from rankrun._agent.remote import dial_back
from rankrun._base.errors import StartError
from rankrun._transport import listener, stub
from rankrun._transport.listener import DialBackListener
from rankrun._wire import secret, tls
from rankrun._wire.frames import MAX_PAYLOAD, Decoder, frames
from rankrun._wire.loop import Loop
from rankrun._wire.messages import ToRank
from rankrun._wire.presence import Beat


class Host:
    """A listener for two agents, with its loop in a thread."""

    def __init__(self):
        self.loop, self.heard, self.closed = Loop(), [], threading.Event()
        self.channels = {}
        self.listener = DialBackListener(self.loop, 2, ["127.0.0.1"], self.admit)
        self.thread = threading.Thread(target=self.loop.run)
        self.thread.start()

    def admit(self, node, channel):
        self.channels[node] = channel
        channel.listen(lambda message, _: self.heard.append(message), self.on_close)

    def on_close(self, why):
        self.heard.append(why)
        self.closed.set()

    def call(self):
        return socket.create_connection(("127.0.0.1", self.listener.ticket.port), timeout=10)

    def enter(self, node, key=None):
        """The socket and its TLS, which is None if it was turned away."""
        sock, handshake = self.call(), secret.Handshake(key or self.listener.ticket.secret, node)
        sock.sendall(handshake.step(b""))
        while not handshake.proven and (data := sock.recv(4096)):
            sock.sendall(handshake.step(data))
        return sock, handshake.tls if handshake.proven else None

    def admits(self, node, key=None):
        sock, session = self.enter(node, key)
        sock.close()
        return session is not None


@contextlib.contextmanager
def answering(monkeypatch, key, serve):
    """Gives agents a ticket to a port at which `serve` gets the first caller."""

    def accept():
        with server.accept()[0] as sock:
            sock.settimeout(10)
            serve(sock)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        ticket = secret.Ticket(key, server.getsockname()[1], ["127.0.0.1"])
        monkeypatch.setenv(secret.TICKET_VARIABLE, ticket.written())
        thread = threading.Thread(target=accept)
        thread.start()
        yield
        thread.join(10)


@pytest.fixture
def host():
    running = Host()
    yield running
    running.loop.post(running.loop.stop)
    running.thread.join(10)
    for part in (running.listener, *running.channels.values(), running.loop):
        part.close()


def test_each_agent_gets_in_once_and_then_the_port_closes(host):
    assert [host.admits(node) for node in (1, 1, 2)] == [True, False, False]
    assert host.admits(0)
    host.loop.post(host.loop.stop)
    host.thread.join(10)
    with pytest.raises(ConnectionRefusedError):
        host.call()


def test_a_wrong_secret_is_dropped(host):
    assert not host.admits(0, b"x" * secret.SIZE)
    assert host.admits(0)


def test_garbage_is_dropped_and_told_nothing(host):
    with host.call() as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n")
        assert sock.recv(1) == b""
    assert host.admits(0)


def test_only_a_stub_with_the_secret_is_sent_rankrun(host):
    for key, is_sent in [(b"x" * secret.SIZE, False), (host.listener.ticket.secret, True)]:
        with host.call() as sock:
            sock.sendall(stub.WANTED + hmac.digest(key, stub.WANTED, "sha256"))
            assert bool(sock.recv(1)) == is_sent
    assert host.admits(0)


def test_a_stalled_caller_is_dropped_at_the_deadline(host, monkeypatch):
    monkeypatch.setattr(listener, "PROOF_TIME", 0.1)
    with host.call() as sock:
        sock.sendall(tls.Tls(server=False).shake(b"")[:20])
        assert sock.recv(1) == b""


def test_many_stalled_callers_do_not_keep_an_agent_out(host):
    stalled = [host.call() for _ in range(listener.MAX_STRANGERS + 20)]
    assert host.admits(0)
    assert stalled[0].recv(1) == b""
    for sock in stalled:
        sock.close()


def test_a_repeated_frame_ends_the_connection(host):
    sock, session = host.enter(0)
    record = session.encrypt(*frames(Beat(1)))
    with sock:
        sock.sendall(record)
        until(lambda: host.heard)
        sock.sendall(record)
        assert host.closed.wait(10)
    first, why = host.heard
    assert first == Beat(1) and why.startswith("data was changed on its way")


def test_an_urgent_message_overtakes_a_long_one(host):
    sock, session = host.enter(0)
    long, sent = bytes(range(256)) * (MAX_PAYLOAD // 8), threading.Event()
    host.loop.post(
        lambda: (host.channels[0].send(ToRank(1), long), host.channels[0].send(Beat(1)), sent.set())
    )
    decoder, received = Decoder(), []
    with sock:
        assert sent.wait(10)
        while len(received) < 2:
            decoder.feed(session.decrypt(sock.recv(1 << 18)))
            received += iter(decoder.next, None)
    assert received == [(Beat(1), b""), (ToRank(1), long)]


def test_an_agent_leaves_a_driver_that_lacks_the_secret(monkeypatch):
    def echo(sock):
        with tls.context(server=True).wrap_socket(sock, server_side=True) as inner:
            inner.sendall(inner.recv(4096))

    with answering(monkeypatch, b"key", echo), pytest.raises(StartError, match="did not prove the job's"):
        dial_back(0)


def test_a_relay_that_ends_tls_on_both_sides_is_refused(host, monkeypatch):
    relayed = []

    def relay(sock):
        with (
            tls.context(server=True).wrap_socket(sock, server_side=True) as agent,
            tls.context(server=False).wrap_socket(host.call()) as driver,
        ):
            relayed.append(agent.recv(4096))
            driver.sendall(relayed[0])
            relayed.append(driver.recv(4096))

    with (
        answering(monkeypatch, host.listener.ticket.secret, relay),
        pytest.raises(StartError, match="could not"),
    ):
        dial_back(0)
    claim, answer = relayed
    assert claim and host.listener.ticket.secret not in claim
    assert (answer, host.channels) == (b"", {})
    assert host.admits(0)
