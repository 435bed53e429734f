"""Many ranks and many nodes give the right answers. benchmarks/scale.py measures what they cost."""

import pytest
from support.simulation import simulate


def test_256_ranks(cli):
    script = "touch $RANK; [ $RANK = 200 ] || exec sleep 600; until [ -e 255 ]; do sleep 0.01; done; exit 7"
    result = cli.run("-n", 256, "--log-dir=logs", "--no-python", "sh", "-c", script)
    assert result.returncode == 7 and "Ranks 0-199,201-255 were stopped" in result.stderr, result


def test_more_forked_ranks_than_one_message_carries_descriptors_for(cli):
    result = cli.run("-n", 210, "--preload=json", "-c", "import os; print(os.environ['RANK'])").ok()
    assert sorted(map(int, result.lines)) == list(range(210))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_thousand_simulated_nodes(cli):
    simulation = simulate(cli, 1024)  # which checks the stacks and the verdict
    assert simulation.report_lines <= 24 and simulation.memory < 300
