"""The driver's line to one node, kept under watch by heartbeats."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankrun._wire.channel import Channel
from rankrun._wire.codec import Message
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.presence import Beat, Hello


class Lost(NamedTuple):
    """The last thing that a link's listener hears."""

    why: str


Listener = Callable[["Link", Message, bytes], object]


def deaf(link: "Link", message: Message, payload: bytes) -> None:
    """The listener of a link that nobody is using."""


class Link:
    def __init__(self, loop: Loop, host: str, lease: float, *, foreign: bool = False) -> None:
        """With a `lease`, each end gives the other up after so many seconds of silence."""
        self.host = host
        self.foreign = foreign  # another rankrun is at the other end, and not an agent
        self.hello: Hello | None = None
        self.lost = ""
        self.started_with: Mapping[str, str] = {}  # the variables that the agent's launcher was given
        self.listener: Listener = deaf
        self.awaiting: Callable[[], str] = lambda: ""
        self.vet: Callable[[Message], bool] = lambda message: True
        self.channel: Channel | None = None
        self._loop, self._lease = loop, lease
        self._timer: Timer | None = None
        self._excused = False  # the rankrun at the other end has said that it is being suspended

    @property
    def up(self) -> bool:
        return bool(self.hello and self.channel and not self.channel.closed)

    def attach(self, channel: Channel, on_closed: Callable[[str], object]) -> None:
        if self.lost:
            return channel.close()
        self.channel = channel
        channel.listen(self._heard, on_closed)

    def greeted(self, hello: Hello) -> None:
        self.hello = hello
        self.resume()

    def send(self, message: Message, payload: bytes = b"", *, bulk: bool = False) -> None:
        if self.channel:
            self.channel.send(message, payload, bulk=bulk)

    def lose(self, why: str) -> None:
        if not self.lost:
            self.close(why)
            self.listener(self, Lost(why), b"")

    def close(self, why: str = "it was let go") -> None:
        self.lost = self.lost or why
        if self._timer:
            self._timer.cancel()
        if self.channel:
            self.channel.close()

    def suspend(self) -> None:
        """This process is about to be stopped, for any length of time."""
        if self._timer:
            self._timer.cancel()
            self.send(Beat(0))

    def resume(self) -> None:
        if self._lease and self.channel and self.up:
            self.channel.heard = time.monotonic()
            self._beat()

    def _heard(self, message: Message, payload: bytes) -> None:
        if isinstance(message, Hello) and not self.hello and not self.foreign:
            self.greeted(message)
        if isinstance(message, Beat):
            self._excused = self.foreign and not message.lease
            return
        if self.vet(message):
            self.listener(self, message, payload)
        else:
            self.lose(f"it sent a {type(message).__name__} message that rankrun does not accept from it.")

    def _beat(self) -> None:
        assert self.channel
        if not self._excused and time.monotonic() - self.channel.heard > self._lease:
            self.lose(
                f"it has been silent for {self._lease:g} s, so it is down, frozen or cut off. "
                "If it is only slow, raise --node-timeout."
            )
        elif self.up:
            self.send(Beat(self._lease))
            self._timer = self._loop.later(min(2, self._lease / 8), self._beat)
