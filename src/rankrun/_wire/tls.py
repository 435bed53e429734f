"""Runs one end of a TLS connection, with no I/O. Only secret.py can tell who is at the other end.

The standard library cannot make a certificate, and has pre-shared keys only from Python 3.13. So the key
exchange is anonymous, which TLS offers up to version 1.2, and with elliptic curves only beside AES-CBC.
OpenSSL authenticates those records after it has encrypted them (RFC 7366).
"""

import functools
import hashlib
import ssl
from collections.abc import Iterator

from rankrun._wire.codec import WireError

SUITE = "AECDH-AES256-SHA"
_RECORD_SIZE = 16 << 10


@functools.cache
def context(server: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname = False
    made.verify_mode = ssl.CERT_NONE
    made.minimum_version = made.maximum_version = ssl.TLSVersion.TLSv1_2
    made.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    made.set_ciphers(f"{SUITE}:@SECLEVEL=0")  # every higher level demands a certificate
    made.set_ecdh_curve("prime256v1")  # a site may prefer one that costs the driver ten times as much
    return made


class Tls:
    def __init__(self, server: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context(server).wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._sent, self._received = hashlib.sha256(), hashlib.sha256()
        # Once there are keys: the same at both ends only if nobody stands between them. It digests the
        # whole handshake, since tls-unique has only 96 bits, for which a relay could find a collision.
        self.binding = b""

    def shake(self, data: bytes) -> bytes:
        """Takes the other end's next bytes of the handshake, and gives the reply."""
        self._received.update(data)
        self._incoming.write(data)
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise WireError(f"TLS failed ({error.reason})") from None
        reply = self._outgoing.read()
        self._sent.update(reply)
        if self._ssl.version():
            ours, theirs = self._sent.digest(), self._received.digest()
            self.binding = ours + theirs if self._ssl.server_side else theirs + ours
        return reply

    def encrypt(self, data: bytes) -> bytes:
        records = []
        for piece in _pieces(data):
            self._ssl.write(piece)
            records.append(self._outgoing.read())
        return b"".join(records)

    def decrypt(self, data: bytes) -> bytes:
        """Gives the content of every record that is now whole."""
        contents = []
        for piece in _pieces(data):
            self._incoming.write(piece)
            try:
                while self._incoming.pending:
                    if not (content := self._ssl.read(_RECORD_SIZE)):
                        raise WireError("the other end closed TLS")
                    contents.append(content)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise WireError(f"data was changed on its way ({error.reason})") from None
        return b"".join(contents)


def _pieces(data: bytes) -> Iterator[memoryview]:
    """Cuts the data up, since a MemoryBIO never shrinks and a driver has two for each node."""
    view = memoryview(data)
    return (view[at : at + _RECORD_SIZE] for at in range(0, len(view), _RECORD_SIZE))
