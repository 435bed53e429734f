"""Real collectives on CPU with JAX and with Paddle, started by --framework and rankrun.init()."""

import importlib.util

import pytest

# Each defines total(), the sum over all ranks of rank + 1.
SUMS = {
    "jax": """
    def total():
        import jax, numpy
        from jax.experimental.multihost_utils import process_allgather
        return int(process_allgather(numpy.array(jax.process_index() + 1)).sum())
    """,
    "paddle": """
    def total():
        import paddle
        value = paddle.to_tensor([paddle.distributed.get_rank() + 1.0])
        if paddle.distributed.get_world_size() > 1:
            paddle.distributed.all_reduce(value)
        return int(value.item())
    """,
}

SCRIPT = """
    import rankrun
    rankrun.init()
    print("sum", rankrun.init().rank, total())
"""


@pytest.fixture(params=SUMS)
def framework(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


def sums(result):
    return [line for line in result.ok().lines if line.startswith("sum")]


def test_a_script(cli, framework):
    script = cli.write(SUMS[framework] + SCRIPT)
    # Neither a proxy nor a scheduler's idea of the ranks may get in the way.
    env = {"http_proxy": "http://127.0.0.1:9", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    assert sums(cli.run("-n", 2, "--framework", framework, script, env=env)) == ["sum 0 3", "sum 1 3"]


def test_a_function_on_two_ranks_and_on_one(cli, framework):
    caller = f"""
    import rankrun
    print("sum", [rankrun.Launcher(n, framework={framework!r}).run(total) for n in (2, 1)])
    """
    assert sums(cli.python(cli.write(SUMS[framework] + caller))) == ["sum [[3, 3], [1]]"]


def test_two_nodes(cli, framework, cluster):
    words = ("--hosts", "node1,node2", "--framework", framework, cli.write(SUMS[framework] + SCRIPT))
    assert sums(cli.run(*words, prefix=cluster.command("login", []))) == ["sum 0 3", "sum 1 3"]


def test_the_cause_is_the_rank_that_failed(cli, framework):
    failing = """
    import rankrun
    assert rankrun.init().rank == 0, "bad batch"
    total()
    """
    words = ("-n", 2, "--framework", framework, "--grace", 1, "--log-dir", "logs")
    assert cli.run(*words, cli.write(SUMS[framework] + failing)).returncode == 1
    assert [(cause["ranks"], cause["message"]) for cause in cli.report()["causes"]] == [
        ([1], "AssertionError: bad batch")
    ]
