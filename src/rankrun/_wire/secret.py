"""How an agent that dials back and its driver prove the job's secret to each other, with no I/O.

    driver   challenge                                proof
    agent                node, challenge, proof

Each part has a fixed size, so nothing is parsed before it is proven. The secret itself never crosses
the connection. Frames are then authenticated, but not encrypted.
"""

import hmac
import os
from typing import NamedTuple

TICKET_VARIABLE = "RANKRUN_TICKET"
SIZE = 32  # of a secret, a challenge and a proof
CLAIM_SIZE = 4 + 2 * SIZE


class Ticket(NamedTuple):
    """All that an agent needs in order to dial back."""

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


class Tagger:
    """The Seal of one direction. Counting the frames shows one that was dropped, repeated or moved."""

    size = SIZE

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def __call__(self, frame: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(self._count.to_bytes(8, "big"))
        mac.update(frame)
        self._count += 1
        return mac.digest()

    def verify(self, frame: bytes, tag: bytes) -> bool:
        return hmac.compare_digest(self(frame), tag)


class Handshake:
    """What both ends derive from the secret and their two challenges."""

    def __init__(self, secret: bytes, challenge: bytes, opening: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return hmac.digest(secret, challenge + opening + purpose, "sha256")

        self.node = int.from_bytes(opening[:4], "big")
        self.claim = opening + derive(b"agent")
        self.driver_proof = derive(b"driver")
        up, down = Tagger(derive(b"up")), Tagger(derive(b"down"))
        self.agent_seals, self.driver_seals = (up, down), (down, up)

    def is_driver(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self.driver_proof)


def answer(secret: bytes, challenge: bytes, node: int) -> Handshake:
    """The agent's side, which sends the handshake's claim."""
    return Handshake(secret, challenge, node.to_bytes(4, "big") + os.urandom(SIZE))


def check(secret: bytes, challenge: bytes, claim: bytes) -> Handshake | None:
    """The driver's side: None for a claim that was not made with the secret."""
    handshake = Handshake(secret, challenge, claim[:-SIZE])
    return handshake if hmac.compare_digest(claim, handshake.claim) else None
