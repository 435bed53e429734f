"""A line delivers every byte once and in order, wherever its streams break."""

import contextlib
import random
import socket
import threading

import pytest

from rankrun._transport.kubernetes import line
from rankrun._wire.loop import Loop


class FlakyStreams:
    """Joins two lines by streams that each carry a few bytes, and drop those that are under way."""

    def __init__(self, loop, lines, chance):
        self.loop, self.lines, self.chance, self.count = loop, lines, chance, 0
        self.middles = []

    def renew(self):
        self.close()
        self.count += 1
        self.left = self.chance.randrange(1, 400_000)
        for one in self.lines:
            end, middle = socket.socketpair()
            self.middles.append(middle)
            fd = end.detach()
            one.attach(fd, fd, b"a wrapper's chatter\n")
        for source, target in (self.middles, self.middles[::-1]):
            self.loop.on_readable(source.fileno(), lambda ends=(source, target): self.carry(*ends))

    def carry(self, source, target):
        data = source.recv(min(self.left, 30_000))
        self.left -= len(data)
        with contextlib.suppress(BlockingIOError):
            if target.send(data, socket.MSG_DONTWAIT) == len(data) and self.left:
                return
        self.renew()

    def close(self):
        while self.middles:
            self.loop.close_fd(self.middles.pop().detach())


@pytest.mark.parametrize("seed", range(3))
def test_both_directions_arrive_whole_and_then_the_last_words(seed, monkeypatch):
    monkeypatch.setattr(line, "WINDOW", 300_000)
    chance, loop, words = random.Random(seed), Loop(), []
    sent, received = [chance.randbytes(2_000_000) for _ in range(2)], [b"", b""]
    pairs = [socket.socketpair() for _ in range(2)]

    def ended(word):
        words.append(word["from"])
        if len(words) == 2:
            loop.stop()

    def write(side):
        pairs[side][1].sendall(sent[side])
        pairs[side][1].shutdown(socket.SHUT_WR)

    def read(side):
        with pairs[side][1].makefile("rb") as stream:
            received[side] = stream.read()

    lines = [line.ResumableLine(loop, inner, ended, lambda: None) for inner, _ in pairs]
    for side, one in enumerate(lines):
        one.on_eof = lambda one=one, side=side: one.end({"from": side})
    threads = [threading.Thread(target=work, args=[side]) for work in (write, read) for side in range(2)]
    streams = FlakyStreams(loop, lines, chance)
    streams.renew()
    for thread in threads:
        thread.start()
    loop.later(60, loop.stop)
    loop.run()
    for closing in (streams, *lines, loop):
        closing.close()
    for thread in threads:
        thread.join()
    for _, outer in pairs:
        outer.close()
    assert sorted(words) == [0, 1] and streams.count > 10
    assert received[0] == sent[1] and received[1] == sent[0]
