"""A function's or a test's rank fails, and its peers spin in `.item()` where no error reaches them."""

import pytest
from support.nccl_jobs import MARKS, one_host

pytestmark = MARKS

STEP = """
import pytest, rankrun, torch.distributed as dist

def step(fail):
    import gpu_rank
    loss = gpu_rank.join()
    assert not (fail and gpu_rank.rank == 1), "bad batch"
    dist.all_reduce(loss)
    loss.item()
    dist.destroy_process_group()
"""


def test_a_call_names_the_rank_and_the_next_call_works(nccl):
    calls = """
with rankrun.Launcher(2, backend=None) as launcher:
    with pytest.raises(rankrun.JobFailed, match="rank 1 .* raised AssertionError"):
        launcher.run(step, True)
    print(launcher.run(step, False))
"""
    assert nccl.python(nccl.write(STEP + calls)).ok().stdout == "[None, None]\n"


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_test_fails_with_the_ranks_error_and_the_next_passes(nccl, hosts):
    tests = """
@pytest.mark.ranks(2, backend=None)
@pytest.mark.parametrize("fail", [True, False])
def test_step(fail):
    step(fail)
"""
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | (one_host(2) if hosts == 1 else {})
    words = ("-m", "pytest", "-p", "rankrun._testing.pytest.plugin", nccl.write(STEP + tests, "test_it.py"))
    result = nccl.python(*words, env=variables)
    assert "1 failed, 1 passed" in result.stdout and "AssertionError: bad batch" in result.stdout, result
    assert "rank 1" in result.stdout.lower(), result
