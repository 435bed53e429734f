"""The table of faults on one machine."""

import pytest
from support import faults

STARTS = {"warm": ["--preload", "json"], "cold": ["--cold"]}


@pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", faults.params())
def test_the_true_cause_is_reported(cli, fault, start):
    faults.check(cli, fault, "-n", faults.RANKS, *STARTS[start])
