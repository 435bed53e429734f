"""What --inject takes, and how it refuses the rest."""

import pytest

import rankrun
from rankrun._base.errors import UsageError
from rankrun._model.faults import Fault, faults_of


def test_a_fault_is_read_in_any_order_and_written_in_one():
    given = [" slow: seconds=2.0, collective=3, rank=01", "slow:rank=1,step=0,seconds=1e-5"]
    faults = faults_of(given)
    assert faults == [Fault("slow", 1, "collective", 3, 2.0), Fault("slow", 1, "step", 0, 1e-5)]
    assert str(faults[0]) == "slow:rank=1,collective=3,seconds=2"
    assert faults_of(list(map(str, faults))) == faults


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("", "takes KIND:rank=R,step=N"),
        ("kill", "takes KIND:rank=R,step=N"),
        ({"kind": "kill"}, "takes KIND:rank=R,step=N"),
        ("kil:rank=1,step=2", "Did you mean kill?"),
        ("kill:rank=1,steps=2", "Did you mean step?"),
        ("kill:step=2", "Add rank=R"),
        ("kill:rank=1", "Give one of step=N and collective=N"),
        ("kill:rank=1,step=2,collective=3", "Give one of step=N and collective=N"),
        ("kill:rank=0,rank=1,step=2", "has rank= twice"),
        ("kill:rank=0,step=2,raise:rank=1,step=3", "repeat the flag"),
        ("kill:rank=-1,step=2", "whole number from 0 for rank=, not '-1'"),
        ("kill:rank=1,step=2.5", "whole number from 0 for step=, not '2.5'"),
        ("kill:rank=1,collective=0", "whole number from 1 for collective="),
        ("hang:rank=1,step=2,seconds=3", "which is for slow"),
        ("slow:rank=1,step=2", "Add seconds=S"),
        *((f"slow:rank=1,step=2,seconds={bad}", "number above 0") for bad in ("0", "-1", "nan", "3s", "")),
        ("slow:rank=1,step=2,seconds=inf", "or the kind hang"),
        (["kill:rank=1,step=2", "raise:rank=1,step=2"], "Move one of them"),
        ("kill:rank=2,step=1", "the job has ranks 0 to 1"),
    ],
)
def test_a_bad_fault_is_refused_before_anything_starts(given, words):
    with pytest.raises(UsageError) as caught:
        rankrun.Launcher(2, inject=given)
    assert words in str(caught.value)
