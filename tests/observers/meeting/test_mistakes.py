"""Which meetings count as a mistake, and which as a certain one. No processes."""

import pytest

from rankrun._model.plan import numbered
from rankrun._model.ranks import rank_specs_of
from rankrun._observers.meeting import mistakes
from rankrun._observers.meeting.messages import Meeting

SPECS = {spec.rank: spec for spec in rank_specs_of(numbered([("a", 2, ()), ("b", 2, ())]))}
NO, ASTRAY = False, [False, False, True, True]
STOP, NOTE, WAIT = "stop", "note", "wait"


def meetings(**fields):
    """Four ranks that wait at the job's store. A list gives a field's value for each."""
    fields = {
        "host": "a",
        "port": 1,
        "number": [0, 1, 2, 3],
        "size": 4,
        "ordinal": 1,
        "stage": "store",
    } | fields
    return [
        Meeting(rank, **{name: one[rank] if isinstance(one, list) else one for name, one in fields.items()})
        for rank in range(4)
    ]


@pytest.mark.parametrize(
    ("fields", "action", "ranks", "words"),
    [
        ({"port": [1, 1, 2, 3], "unanswered": ASTRAY}, STOP, [2, 3], "listens at port 1"),
        ({"host": "localhost", "unanswered": ASTRAY, "is_own_address": True}, STOP, [2, 3], "it runs on a"),
        ({"host": list("aabb"), "unanswered": ASTRAY, "is_own_address": True}, STOP, [2, 3], "MASTER_ADDR"),
        ({"size": [4, 8, 4, 4]}, STOP, [1], "size of 8, and ranks 0,2-3 gave 4"),
        ({"size": [8, 8, 8, 4]}, STOP, [0, 1, 2], "size of 8, and rank 3 gave 4"),
        ({"number": [0, 1, 0, 1]}, STOP, [2, 3], "not LOCAL_RANK"),
        ({"number": [0, 1, 1, 3], "stage": "collective"}, STOP, [2], "ranks 1-2 each came as rank 1"),
        ({"number": [1, 2, 3, 4]}, STOP, [3], "as rank 4 in a world of 4"),
        ({"number": [0, 1, 1, 3], "stage": ""}, WAIT, [2], ""),  # it may never use the group
        ({"size": 8}, NOTE, [0, 1, 2, 3], "size of 8, and the job has 4 ranks"),
        ({"port": [1, 2, 3, 4], "number": 0}, NOTE, [0, 1, 2, 3], "too few came"),
        ({"unanswered": ASTRAY}, NOTE, [2, 3], "firewall"),
        ({"port": [1, 1, 2, 2], "unanswered": ASTRAY, "has_children": True}, NOTE, [2, 3], "at port 2"),
        ({"port": [1, 1, 2, 2], "unanswered": ASTRAY, "ordinal": [1, 1, 2, 2]}, NOTE, [2, 3], "at port 2"),
        ({"number": [0, 1, 0, 1], "is_hasty": True}, NOTE, [2, 3], "not LOCAL_RANK"),
    ],
)
def test_a_mistake(fields, action, ranks, words):
    found = mistakes.find(meetings(**fields), SPECS)
    assert (found.ranks, WAIT if not found.hangs else STOP if found.is_certain else NOTE) == (ranks, action)
    assert words in found.words


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="all is well"),
        pytest.param(
            {"size": [4, 4, 4, 0], "port": [1, 2, 2, 0], "unanswered": [NO, True, True, NO]}, id="late"
        ),
        pytest.param({"unanswered": True}, id="the store is not up yet"),
        pytest.param({"host": "localhost", "number": [0, 1, 0, 1], "size": 2}, id="a world on each node"),
        pytest.param({"port": [1, 1, 2, 2], "number": [0, 1, 0, 1], "size": 2}, id="two worlds"),
        pytest.param({"number": 0, "size": 1, "stage": "collective"}, id="worlds of one"),
        pytest.param({"size": [2, 2, 4, 4], "ordinal": 2}, id="one store in turns"),
        pytest.param({"size": 8, "stage": "collective"}, id="the other processes have come"),
    ],
)
def test_no_mistake(fields):
    assert mistakes.find(meetings(**fields), SPECS) is None


def test_ports_that_lead_to_one_store_stop_nothing():
    found = mistakes.find(meetings(port=[1, 1, 2, 2]), SPECS)
    assert not (found and found.is_certain)


def test_the_table_stays_short():
    many = [Meeting(rank, "::1", 100 + rank, rank, 50) for rank in range(50)]
    lines = mistakes.table(many).splitlines()
    assert (lines[1], lines[4:]) == (
        "Rank 1 came to [::1]:101 as rank 1 of 50.",
        ["Ranks 4-49 came to other places, or with other sizes."],
    )
