"""The table of Handshake, with both ends in one process and no socket."""

import pytest

from rankrun._wire.codec import WireError
from rankrun._wire.secret import SIZE, Handshake, Ticket

KEY = b"k" * SIZE


def at_the_proof(agents_key=KEY):
    """Gives both ends once TLS is up, and the agent's proof, which the driver has not heard yet."""
    agent, driver = Handshake(agents_key, 7), Handshake(KEY)
    data = agent.step(b"")
    while not agent.tls.binding:
        data = agent.step(driver.step(data))
    return agent, driver, data


@pytest.mark.parametrize("size", [1, 7, 1 << 16])
def test_both_ends_are_proven_however_the_bytes_are_cut(size):
    agent, driver = Handshake(KEY, 7), Handshake(KEY)
    data = agent.step(b"")
    for end in [driver, agent] * 3:
        assert not end.proven and KEY not in data
        data = b"".join(end.step(data[at : at + size]) for at in range(0, len(data), size))
    assert (agent.proven, driver.proven, driver.node, data) == (True, True, 7, b"")
    assert driver.tls.decrypt(agent.tls.encrypt(b"hello")) == b"hello"


def test_a_wrong_secret_is_refused():
    _, driver, proof = at_the_proof(b"x" * SIZE)
    with pytest.raises(WireError, match="did not prove"):
        driver.step(proof)
    assert not driver.proven


def test_nothing_may_follow_a_proof():
    agent, driver, proof = at_the_proof()
    with pytest.raises(WireError, match="did not prove"):
        driver.step(proof + agent.tls.encrypt(b"more"))


def test_an_agent_does_not_take_its_own_proof_for_the_drivers():
    agent, driver, proof = at_the_proof()
    with pytest.raises(WireError, match="did not prove"):
        agent.step(driver.tls.encrypt(driver.tls.decrypt(proof)))


def test_a_proof_holds_for_one_connection_only():
    _, first_driver, proof = at_the_proof()
    agent, driver, other_proof = at_the_proof(b"x" * SIZE)
    driver.tls.decrypt(other_proof)  # TLS counts its records
    with pytest.raises(WireError, match="did not prove"):
        driver.step(agent.tls.encrypt(first_driver.tls.decrypt(proof)))


def test_what_is_not_tls_is_refused():
    with pytest.raises(WireError, match="TLS failed"):
        Handshake(KEY).step(b"GET / HTTP/1.1\r\n")


def test_a_ticket_can_be_written_down_but_is_not_shown():
    ticket = Ticket(KEY, 4000, ["127.0.0.1", "::1"])
    assert Ticket.read(ticket.written()) == ticket
    assert repr(ticket) == "Ticket(port=4000)"
