"""The grammar of --hosts, and how ranks are dealt out to the hosts."""

import random

import pytest

from rankrun._base.errors import UsageError
from rankrun._plan.hosts import Host, parse_hosts, place


def test_every_form_together():
    assert parse_hosts("a,b:4,n[1-2,5]:2, c:gpus=0+2") == [
        Host("a", None, ()),
        Host("b", 4, ()),
        Host("n1", 2, ()),
        Host("n2", 2, ()),
        Host("n5", 2, ()),
        Host("c", 2, (0, 2)),
    ]


def test_a_sequence_holds_the_same_grammar():
    assert parse_hosts(["a:2", "n[1-2]"]) == parse_hosts("a:2,n[1-2]")


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("MyAlias", Host("MyAlias")),
        ("ann.lee@gpu-1.example.org:2", Host("ann.lee@gpu-1.example.org", 2)),
        ("192.0.2.7:3", Host("192.0.2.7", 3)),
        ("2001:db8::4", Host("2001:db8::4")),
        ("[2001:db8::4]:2", Host("2001:db8::4", 2)),
        ("ann@[fe80::1%eth0]:gpus=1", Host("ann@fe80::1%eth0", 1, (1,))),
    ],
)
def test_users_and_addresses(text, host):
    assert parse_hosts(text) == [host]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no host"),
        ([], "names no host"),
        (4, "string or a list of strings"),
        (["a", None], "string or a list of strings"),
        ("-v", "does not start with a dash"),
        ("ann@-v", "does not start with a dash"),
        ("-v@a", "does not start with a dash"),
        ("a;b", "not a host name"),
        ("a,4", "'4' is not a host name"),
        (":2", "not a host name"),
        ("a:", "not a count"),
        ("a:0", "not a count"),
        ("a:-1", "not a count"),
        ("a:two", "'two' is not a count"),
        ("a:2:3", "too many colons"),
        ("a:gpus=", "GPU numbers"),
        ("a:gpus=0+0", "different GPU numbers"),
        ("n[2-1]", "bad range"),
        ("a[1-600000]:2,b[1-600000]", "more than 1,000,000"),
    ],
)
def test_bad_hosts(text, message):
    with pytest.raises(UsageError, match=message):
        parse_hosts(text)


@pytest.mark.parametrize(
    ("hosts", "n", "per_node", "placed"),
    [
        ("a,b", None, None, "a:1,b:1"),
        ("a,b,A", None, None, "a:2,b:1"),
        ("a:2,b,a:3", None, None, "a:5,b:1"),
        ("a,a,b", None, 4, "a:4,b:4"),
        ("a,b:4", None, 2, "a:2,b:4"),
        ("a:8,b:8", None, 2, "a:2,b:2"),
        ("a:4,b:4,c:4", 5, None, "a:4,b:1"),
        ("a,b,c", 7, None, "a:3,b:2,c:2"),
        ("a,b,c", 2, None, "a:1,b:1"),
        ("a,a,b", 6, None, "a:4,b:2"),
        ("a,b:4", 7, None, "a:3,b:4"),
        ("a,b", 5, 4, "a:4,b:1"),
        ("a:gpus=3+1+2,b", 2, None, "a:gpus=3+1"),
        ("a:gpus=3+1+2", None, 1, "a:gpus=3"),
        ("a:gpus=0,a:gpus=2", None, None, "a:gpus=0+2"),
    ],
)
def test_placing(hosts, n, per_node, placed):
    assert place(parse_hosts(hosts), n, per_node) == parse_hosts(placed)


@pytest.mark.parametrize(
    ("hosts", "n", "per_node", "message"),
    [
        ("a:2,b:2", 5, None, "-n 5 is more than the 4 .* Lower -n"),
        ("a,b", 5, 2, "-n 5 is more than the 4"),
        ("a:4,b:2", None, 3, "--nproc-per-node 3 is more than the 2 given for b"),
        ("a", 0, None, "-n must be at least 1"),
        ("a", None, 0, "--nproc-per-node must be at least 1"),
        ("a:gpus=0,a:2", None, None, "Name it once"),
        ("a:gpus=0,a:gpus=0", None, None, "Name it once"),
    ],
)
def test_what_cannot_be_placed(hosts, n, per_node, message):
    with pytest.raises(UsageError, match=message):
        place(parse_hosts(hosts), n, per_node)


def test_any_text_is_placed_or_refused():
    rng = random.Random(2)
    pieces = [
        "a",
        "B",
        "b",
        ",",
        ",",
        ":",
        ":2",
        "::",
        ":gpus=1+0",
        "[1-2]",
        "[",
        "]",
        "@",
        "-",
        " ",
        "$",
        "7",
    ]
    placed = 0
    for _ in range(10000):
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 7)))
        n, per_node = rng.choice([None, 1, 3, 8]), rng.choice([None, None, 1, 2])
        try:
            nodes = place(parse_hosts(text), n, per_node)
        except UsageError:
            continue
        placed += 1
        assert n in (None, sum(node.slots for node in nodes))
        assert len({node.name for node in nodes}) == len(nodes)
        for node in nodes:
            assert node.slots >= 1
            assert len(node.gpus) in (0, node.slots)
            assert not any(part.startswith("-") or "$" in part for part in node.name.split("@"))
    assert placed > 500
