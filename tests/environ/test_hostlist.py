"""Lists of hosts in Slurm's short form, such as node[1-4]."""

import random
import time

import pytest
from support import fuzzers

from rankrun._base.errors import UsageError
from rankrun._environ import hostlist


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("a", "a"),
        ("b,a,,b c\td", "b a b c d"),
        ("n[1-3,7]", "n1 n2 n3 n7"),
        ("n[08-11]", "n08 n09 n10 n11"),
        ("n[8-011]", "n8 n9 n10 n11"),
        ("n[1, 3 - 4]", "n1 n3 n4"),
        ("gpu-a-[1-2],login", "gpu-a-1 gpu-a-2 login"),
        ("a[1-2]b[3-4]", "a1b3 a1b4 a2b3 a2b4"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
    ],
)
def test_expands(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    "text", ["n[3-1]", "n[a-c]", "n[1-9:2]", "n[]", "n[1,]", "n[1-]", "n[1-2", "n1]", "n[[1]]", "n[\u0661]"]
)
def test_a_bad_list_is_quoted_with_an_example(text):
    with pytest.raises(UsageError, match=r"node\[1-4,7\]") as caught:
        hostlist.expand(text)
    assert repr(text) in str(caught.value)


@pytest.mark.parametrize(
    "text", ["n[0-1000000]", "n[1-999999999999999]", "a[1-9999]b[1-9999]", "a[1-600000],b[1-600000]"]
)
def test_too_many_hosts_are_refused_without_making_them(text):
    started = time.process_time()
    with pytest.raises(UsageError, match="more than 1,000,000 hosts"):
        hostlist.expand(text)
    assert time.process_time() - started < 0.05


def test_the_limit_itself_is_allowed():
    assert hostlist.count("n[1-1000000]") == hostlist.MAX_HOSTS


def test_any_text_is_expanded_or_refused():
    rng = random.Random(1)
    pieces = ["n", "[", "]", "-", ",", " ", "0", "1", "12", "[1-3]", "[07,9]", "\u00b2", "9" * 5000]
    expanded = 0
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randrange(7)))
        try:
            names = hostlist.expand(text)
        except UsageError:
            continue
        expanded += 1
        assert len(names) == hostlist.count(text)
        assert hostlist.expand(",".join(names)) == names
    assert expanded > 1000


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("x" * 250 + "[1-999999]", "255 characters", id="long names"),
        pytest.param("[1]" * 256, "255 characters", id="many groups"),
        pytest.param("a," * 2_000_001, "4,000,000 characters", id="long list"),
    ],
)
def test_the_limits_of_a_hostlist(text, limit):
    with pytest.raises(UsageError, match=limit):
        hostlist.expand(text)


def test_nonsense_is_accepted_or_refused():
    fuzzers.check("hostlists")
