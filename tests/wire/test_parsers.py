"""Any bytes from a peer give a message or a clear error, within a cap on time and memory."""

import pytest
from support import fuzzers


@pytest.mark.parametrize(("parser", "rounds"), [("frames", 2000), ("handshakes", 500)])
def test_nonsense_is_accepted_or_refused(parser, rounds):
    fuzzers.check(parser, rounds)
