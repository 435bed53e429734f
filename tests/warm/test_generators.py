"""Each library's global generator is still where the template looks for a seed."""

import importlib
import os

import pytest

from rankrun._warm.generators import GeneratorWatch


@pytest.mark.parametrize(
    ("module", "seed", "draw"),
    [
        ("random", "seed", lambda it: it.random()),
        ("numpy.random", "seed", lambda it: it.random()),
        pytest.param("torch", "manual_seed", lambda it: it.rand(1).item(), marks=pytest.mark.torch),
    ],
)
def test_a_seeded_generator_is_restored_and_no_other(module, seed, draw):
    pytest.importorskip(module.partition(".")[0])
    library = importlib.import_module(module)
    watch = GeneratorWatch()
    draw(library)
    assert (watch.used(), watch.seeded()) == ([module], {})
    getattr(library, seed)(int.from_bytes(os.urandom(3), "big"))
    draw(library)
    [restore], following = watch.seeded().values(), draw(library)
    restore()
    assert draw(library) == following
