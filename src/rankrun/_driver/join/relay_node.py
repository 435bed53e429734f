"""A node at which another rankrun runs the ranks, as its coordinator sees it."""

from collections.abc import Sequence
from functools import partial

from rankrun._driver.evidence import signal_name
from rankrun._driver.join import vetting
from rankrun._driver.link import Link, Lost
from rankrun._driver.node import NodeListener, Terms
from rankrun._model.plan import NodeSpec
from rankrun._model.ranks import RankSpec, World
from rankrun._wire import joining
from rankrun._wire.codec import UP, Message, route_of
from rankrun._wire.loop import Callback
from rankrun._wire.messages import Signalled


class RelayNode:
    """Its program, input, output and logs are its own affair."""

    def __init__(self, spec: NodeSpec, link: Link, address: str, *, dispensable: bool) -> None:
        self.spec, self.link, self.address = spec, link, address
        self._dispensable = dispensable

    def prepare(self, ranks: Sequence[RankSpec], terms: Terms, listener: NodeListener) -> None:
        self._listener, self.link.listener = listener, self._heard
        self.link.vet = partial(vetting.is_sound, direction=UP, ranks=set(self.spec.ranks))
        self.link.send(joining.Assign(terms.attempt, list(ranks), self.address, terms.hash_seed))

    def start(self, world: World) -> None:
        self.link.send(joining.Go(world))

    def send(self, message: Message) -> None:
        if route_of(message).crosses:
            self.link.send(message)

    def tell(self, data: str, payload: bytes) -> None:
        """Its ranks hear from their own front door."""

    def sync(self, done: Callback) -> None:
        done()

    def pause_input(self, paused: bool) -> None:
        """It gets none from here."""

    def announce(self, text: str) -> None:
        self.link.send(joining.Failing(text))

    def log_of(self, rank: int) -> str | None:
        return None

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        if isinstance(message, Signalled) and self._dispensable:  # the job may go on without it
            link.lose(f"its rankrun was stopped by {signal_name(message.signal)}.")
        else:
            self._listener(self, Lost(message.why) if isinstance(message, joining.Dropped) else message, b"")
