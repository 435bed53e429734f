"""Proves the job's secret between an agent that dials back and its driver, both ways. It does no I/O.

    state    event                         an agent replies   the driver replies   next state
    shaking  part of TLS's handshake       its next part      its next part        shaking
             the handshake's end           node and proof     its last part        proving
    proving  part of a proof                                                       proving
             the right proof                                  node and proof       proven
    any      anything else                 raises WireError

A proof holds for one TLS connection alone, so a relay that ends TLS on both sides cannot pass it on. It has
a fixed size, and nothing of the job is parsed or sent before it. The secret itself never crosses.
"""

import hmac
from typing import NamedTuple

from rankrun._wire.codec import WireError

TICKET_VARIABLE = "RANKRUN_TICKET"
SIZE = 32  # of a secret and a proof
_NODE_SIZE = 4


class Ticket(NamedTuple):
    """Holds all that an agent needs in order to dial back."""

    secret: bytes
    port: int
    addresses: list[str]

    def __repr__(self) -> str:
        return f"Ticket(port={self.port})"

    def written(self) -> str:
        return ",".join([self.secret.hex(), str(self.port), *self.addresses])

    @classmethod
    def read(cls, text: str) -> "Ticket":
        secret, port, *addresses = text.split(",")
        return cls(bytes.fromhex(secret), int(port), addresses)


def why_no_encryption() -> str:
    """Says what this Python lacks for a Handshake, as a clause. Empty if nothing."""
    try:
        from rankrun._wire import tls
    except ImportError as error:
        return f"has no ssl module ({error})"
    try:
        tls.context(server=False)
    except (OSError, ValueError):
        return f"has an OpenSSL without TLS 1.2 and its suite {tls.SUITE}"
    return ""


class Handshake:
    """Plays an agent's end of one connection or, without a node, the driver's.

    It is shaking until `tls` has a binding, and then proving until it is `proven`.
    """

    def __init__(self, secret: bytes, node: int | None = None) -> None:
        from rankrun._wire.tls import Tls

        self._secret, self._is_driver = secret, node is None
        self._heard = b""
        self.tls = Tls(server=self._is_driver)
        self.node = node or 0
        self.proven = False

    def step(self, data: bytes) -> bytes:
        """Takes the other end's next bytes, and gives the reply. An agent begins, with none."""
        if not self.tls.binding:
            reply = self.tls.shake(data)
            if self.tls.binding and not self._is_driver:
                reply += self.tls.encrypt(self._claim(b"agent"))
            return reply
        self._heard += self.tls.decrypt(data)
        if len(self._heard) < _NODE_SIZE + SIZE:
            return b""
        if self._is_driver:
            self.node = int.from_bytes(self._heard[:_NODE_SIZE], "big")
        if not hmac.compare_digest(self._heard, self._claim(b"agent" if self._is_driver else b"driver")):
            raise WireError("it did not prove the job's secret")
        self.proven = True
        return self.tls.encrypt(self._claim(b"driver")) if self._is_driver else b""

    def _claim(self, role: bytes) -> bytes:
        node = self.node.to_bytes(_NODE_SIZE, "big")
        return node + hmac.digest(self._secret, self.tls.binding + node + role, "sha256")
