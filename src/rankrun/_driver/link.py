"""The driver's line to one node. Heartbeats tell a node that is gone or frozen from one that is only quiet.

state       begins with                             then
awaited     its transport's start                   up, at the node's Hello
up          a Hello, or `resume`                    lost, if it is silent for the lease
excused     the other end says it is suspended      up, at its next beat; no silence counts meanwhile
suspended   `suspend`, before this end is stopped   it sends no beats, and has told the other end so
lost        `lose` or `close`, in any state         for good; only `lose` tells the listener
"""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankrun._wire.channel import Channel
from rankrun._wire.codec import UP, Message, route_of
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.presence import Beat, Hello

_NEARLY = 0.9  # of a lease: a beat that is sent later may arrive too late
_ABOUT_PROJECT = ("FoundProject", "Cargo", "Taken")  # by name, since a link is made before they are loaded


class HungUp(NamedTuple):
    """The node's channel has closed. Lost follows when its transport has found out why."""


class Lost(NamedTuple):
    """The last thing that a link's listener hears."""

    why: str


Listener = Callable[["Link", Message, bytes], object]


def deaf(link: "Link", message: Message, payload: bytes) -> None:
    """Listens to a link that nobody is using."""


class Link:
    def __init__(self, loop: Loop, host: str, lease: float, *, is_relay: bool = False) -> None:
        """With a `lease`, each end gives the other up after so many seconds of silence.

        Each counts only the time in which it ran itself, so a job that is suspended as a whole goes on.
        """
        self.host = host
        self.is_relay = is_relay  # another rankrun is at the other end, and not an agent
        self.hello: Hello | None = None
        self.lost = ""
        self.started_with: Mapping[str, str] = {}  # the variables that the agent's launcher was given
        self.listener: Listener = deaf
        self.about_project: Listener = deaf  # hears that in place of the listener, and every Lost
        self.shares: set[str] = set()  # the project folders that the node was found to see
        self.awaiting: Callable[[], str] = lambda: ""
        self.vet: Callable[[Message], bool] = lambda message: bool(route_of(message).direction & UP)
        self.channel: Channel | None = None
        self._loop, self._lease = loop, lease
        self._interval = min(2, lease / 8)
        self._timer: Timer | None = None
        self._excused = False  # the other end has said that it is being suspended
        self._beat_at = 0.0  # by the wall clock, which alone goes on while the machine sleeps
        self._lapse = self._lapse_ended = 0.0

    @property
    def overdue(self) -> bool:
        """Whether the other end has been silent for over half of the lease."""
        return bool(self._beat_at) and not self._excused and self._silence() > self._lease / 2

    @property
    def lapse(self) -> float:
        """For how long this end sent no beat, if the other may have given it up for that. Otherwise 0."""
        seconds = time.time() - self._beat_at
        return seconds if self._beat_at and seconds > _NEARLY * self._lease else self._lapse

    @property
    def up(self) -> bool:
        return bool(self.hello and self.channel and not self.channel.closed)

    def attach(self, channel: Channel, on_closed: Callable[[str], object]) -> None:
        if self.lost:
            return channel.close()

        def closed(why: str) -> None:
            if self.hello:
                self.listener(self, HungUp(), b"")
            on_closed(why)

        self.channel = channel
        channel.listen(self._heard, closed)

    def greeted(self, hello: Hello) -> None:
        self.hello = hello
        self.resume()

    def send(self, message: Message, payload: bytes = b"") -> None:
        if self.channel:
            self.channel.send(message, payload)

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
        self.about_project(self, Lost(self.lost), b"")

    def suspend(self) -> None:
        """Tells the other end that this process is about to be stopped, for any length of time."""
        if self._timer:
            self._timer.cancel()
            self._beat_at = 0.0
            self.send(Beat(0))

    def resume(self) -> None:
        if self._lease and self.channel and self.up:
            self.channel.heard = self._loop.now()
            self._beat()

    def _heard(self, message: Message, payload: bytes) -> None:
        if isinstance(message, Hello) and not self.hello and not self.is_relay:
            self.greeted(message)
        if isinstance(message, Beat):
            self._excused = message.suspending or (self.is_relay and not message.lease)
            if self._loop.now() - self._lapse_ended > self._interval:  # too late to have lain waiting
                self._lapse = 0.0
            return
        if self.vet(message):
            is_aside = type(message).__name__ in _ABOUT_PROJECT and not self.is_relay
            (self.about_project if is_aside else self.listener)(self, message, payload)
        else:
            self.lose(f"it sent a {type(message).__name__} message that rankrun does not accept from it.")

    def _silence(self) -> float:
        assert self.channel
        return self._loop.now() - self.channel.heard

    def _beat(self) -> None:
        if not self._excused and self._silence() > self._lease:
            self.lose(
                f"it has been silent for {self._lease:g} s, so it is down, frozen or cut off. "
                "If it is only slow, raise --node-timeout."
            )
        elif self.up:
            if (lapse := self.lapse) != self._lapse:
                self._lapse, self._lapse_ended = lapse, self._loop.now()
            self._beat_at = time.time()
            self.send(Beat(self._lease))
            self._timer = self._loop.later(self._interval, self._beat)
