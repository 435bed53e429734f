"""What samples tell of a line, and what sampling does to the interpreter."""

import random
import sys

import pytest

from rankrun._observers.insight.timing.places import Haste, Visits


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


@pytest.mark.parametrize("every", [1, 2, 3, 50])
@pytest.mark.parametrize("seen", [1, 0.5, 0.05], ids="seen in {:.0%} of its steps".format)
def test_a_line_is_periodic_if_it_skips_steps_however_few_of_its_own_are_sampled(every, seen):
    chance, visits = random.Random(0), Visits()
    steps = [step for step in range(7, 4000 * every, every) if chance.random() < seen]
    said = [visits.is_periodic("train.py:30", step) for step in steps for _ in range(2)]
    assert all(said) if every > 1 else sum(said) < 0.05 * len(said)


def test_a_period_that_starts_anew_with_each_epoch_is_found_again():
    visits = Visits()
    said = [
        visits.is_periodic("train.py:30", 101 * epoch + at) for epoch in (0, 1) for at in range(2, 101, 2)
    ]
    assert not said[50] and all(said[57:])
