"""A slice of `make soak`, on the other transports."""

import pytest
from support import soak


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("transport", soak.TRANSPORTS[1:])
def test_a_random_fault(tmp_path, lab, transport, seed):
    soak.run(soak.draw(10 * soak.TRANSPORTS.index(transport) + seed, [transport], gloo=False), tmp_path, lab)
