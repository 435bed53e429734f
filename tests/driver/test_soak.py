"""A slice of `make soak`."""

import pytest
from support import soak, soak_collectives


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_fault(tmp_path, seed):
    soak.run(soak.draw(seed, ["local"], gloo=False), tmp_path)


def failures(seeds, folder):
    endings = list(soak_collectives.side_by_side(seeds, folder, 3))
    assert len(endings) == len(seeds)
    return "\n".join(repr(ending) for ending in endings if ending.verdict in soak_collectives.FAILURES)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.proof
def test_healthy_jobs_that_look_stuck_finish(tmp_path):
    held = {"schedule", "uneven_all_to_all", "reshaped", "ddp_join", "second_thread", "caught_further_out"}
    seeds = [seed for seed in range(0, 50, 2) if soak_collectives.draw(seed).held in held]
    assert len(seeds) == len(held)
    assert not (found := failures(seeds, tmp_path)), found


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.proof
def test_a_random_mismatch_is_laid_to_the_odd_rank(tmp_path):
    seeds = [1, 5, 7, 9, 15, 41, 47, 49, 51, 59, 65, 187, 321, 381, 551, 717, 729, 1195, 1243, 2887, 2899]
    assert len({soak_collectives.draw(seed).mistake for seed in seeds}) == 6
    assert not (found := failures(seeds, tmp_path)), found
