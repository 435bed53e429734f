"""What sampling does to the interpreter."""

import sys

import pytest

from rankrun._observers.insight.timing.places import Haste


@pytest.mark.parametrize("own", [None, 0.02])
def test_the_switch_interval_is_put_back_unless_the_program_has_set_its_own(own):
    haste, usual = Haste(), sys.getswitchinterval()
    try:
        for _ in range(2):
            haste.set(True)
            assert sys.getswitchinterval() < 0.001
        if own:
            sys.setswitchinterval(own)
        haste.set(False)
        assert sys.getswitchinterval() == pytest.approx(own or usual)
    finally:
        sys.setswitchinterval(usual)
