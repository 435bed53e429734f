"""A slice of `make soak`."""

import pytest
from support import soak


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_fault(tmp_path, seed):
    soak.run(soak.draw(seed, ["local"], gloo=False), tmp_path)
