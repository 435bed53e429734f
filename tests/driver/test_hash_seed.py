"""All ranks of a job meet the members of a set in one order."""

import pytest
from cluster.ways import each_way

SHOW = ("-c", "print(hash('loss'))")


def hashes(cli, *words, **options):
    return set(cli.run("-n", 2, *words, *SHOW, **options).ok().lines)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--cold", "--preload=json"])
@pytest.mark.parametrize("seed", [None, "random", ""])
def test_each_job_has_one_random_seed(cli, start, seed):
    first, second = (hashes(cli, start, env={"PYTHONHASHSEED": seed}) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("seed", ["0", "7"])
def test_the_users_seed_is_kept(cli, seed):
    own = {"PYTHONHASHSEED": seed}
    expected = set(cli.python(*SHOW, env=own).ok().lines)
    assert hashes(cli, env=own) == hashes(cli, f"--env=PYTHONHASHSEED={seed}", "--preload=json") == expected


def test_restarts_and_joined_nodes_share_it(cli, port):
    code = "import os; print(hash('loss')); assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'"
    words = ["--nnodes=2", "--max-restarts=1", f"--master-port={port}", "-c", code]
    nodes = [cli.start(f"--node-rank={node}", *words) for node in (0, 1)]
    lines = [line for node in nodes for line in node.wait().ok().lines]
    assert len(lines) >= 3 and len(set(lines)) == 1


def test_a_kept_template_keeps_its_seed(cli, tmp_path):
    own = {"XDG_STATE_HOME": str(tmp_path / "state")}
    first, second = (hashes(cli, "--keep-warm=60", "--preload=json", env=own) for _ in range(2))
    cli.run("stop", env=own).ok()
    assert len(first) == 1 and first == second


@each_way()
def test_all_nodes_have_one_hash_seed(cli, lab, way):
    lines = way.run(cli, lab, "-c", "print(hash('loss'))", env={"PYTHONHASHSEED": "random"}).ok().lines
    assert len(lines) == 3 and len(set(lines)) == 1
