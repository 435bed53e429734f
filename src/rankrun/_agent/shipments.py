"""Serves a driver's requests about the project's copy on a thread, so that no disk delays a heartbeat.

Each request has its own, which is gone before the answer is sent. So the agent never forks beside one.
"""

import threading
from functools import partial

from rankrun._shipping.line import CargoLine, LineCut
from rankrun._shipping.messages import Trouble
from rankrun._shipping.server import REQUESTS, CopyServer
from rankrun._wire.channel import Channel
from rankrun._wire.codec import Message, decode, encode
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Cargo

_LAST_TIME = 2.0  # for a thread that is putting files in their places


class Shipments:
    """Lasts as long as one driver's connection."""

    def __init__(self, loop: Loop, driver: Channel) -> None:
        self._loop, self._driver = loop, driver
        self._server = CopyServer()
        self._line: CargoLine | None = None
        self._thread: threading.Thread | None = None

    def hear(self, message: Message, payload: bytes) -> None:
        if self._line:
            self._line.hear(message, payload)
        elif isinstance(message, Cargo) and isinstance(request := decode(message.body.encode()), REQUESTS):
            self._line = CargoLine(self._loop, self._driver.send)
            self._thread = threading.Thread(
                target=self._work, args=(self._line, request, payload), daemon=True
            )
            self._thread.start()

    def abandon(self) -> None:
        """Ends a job that has lost its driver, once its ranks are gone."""
        self._server.settle()

    def close(self) -> None:
        """Lets other jobs have the copy."""
        if self._line and self._thread:
            self._line.cut("the driver is gone.")
            self._thread.join(_LAST_TIME)
        if not (self._thread and self._thread.is_alive()):
            self._server.release()

    def _work(self, line: CargoLine, request: Message, payload: bytes) -> None:
        try:
            answer, payload = self._server.answer(line, request, payload)
        except LineCut as cut:
            answer, payload = Trouble(str(cut)), b""
        except Exception as error:  # the driver must not be left to wait
            answer, payload = Trouble(f"rankrun failed there with {error!r}. Please report that."), b""
        self._loop.post(partial(self._answer, answer, payload))

    def _answer(self, answer: Message, payload: bytes) -> None:
        assert self._thread
        self._thread.join()
        self._line = self._thread = None
        self._driver.send(Cargo(encode(answer).decode()), payload)
