"""The pytest plugin, which runs tests marked with `ranks` on ranks.

    in pytest's own process   plugin       the hooks and fixtures that pytest loads
                              choices      what the options and the marker ask for
                              preloading   what the ranks are forked from
                              caller       sends each marked test to ranks, and announces its result
                              merging      makes one set of reports from those of all ranks
    in a template or a rank   replay       repeats the configuration and the collection
                              forking      checks that forks can share that collection
                              ranks        runs the tests that the caller orders
    in both                   identity     tells whether two processes mean the same test

The stash keys are here, so that `plugin` and the modules that it loads later need not import each other.
"""

from pathlib import Path
from typing import NamedTuple

import pytest


class RankFixtures:
    """The values of the fixtures `rank`, `world_size` and `shared_tmp_path`."""

    rank = world_size = 0
    shared: Path


class Surroundings(NamedTuple):
    """The variables and sys.path after collection, before any test or fixture could change them."""

    env: dict[str, str]
    path: list[str]


ON_RANK = pytest.StashKey[RankFixtures]()  # on the configuration, in a template or a rank only
SURROUNDINGS = pytest.StashKey[Surroundings]()  # on the configuration
TIMER = pytest.StashKey[float]()  # on an item: the limit of pytest-timeout
