"""Marked tests on other nodes, and with another framework."""

import importlib.util
import sys

import pytest

ON_NODES = """
    import ctypes, os, socket
    import pytest, torch, torch.distributed as dist
    import lib

    @pytest.mark.ranks(2, reuse=True)
    @pytest.mark.parametrize("turn", [0, 1])
    def test_hosts(rank, shared_tmp_path, turn):
        (shared_tmp_path / str(rank)).touch()
        hosts = [None, None]
        dist.all_gather_object(hosts, socket.gethostname())
        assert hosts == ["node1", "node2"] and len(os.listdir(shared_tmp_path)) == 2
        lib.pick(rank)

    @pytest.mark.ranks(2)
    def test_fails(rank):
        print("printed on", socket.gethostname())
        assert rank == 0, "the cause"
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_crashes(rank):
        ctypes.string_at(0) if rank else dist.barrier()

    @pytest.mark.ranks(2, gpus=64)
    def test_gpus():
        pass
"""


@pytest.mark.torch
@pytest.mark.parametrize("via", ["ssh", "slurm"])
def test_ranks_on_two_nodes(cli, cluster, via):
    cli.write(ON_NODES, "test_it.py")
    cli.write("def pick(rank):\n    if rank:\n        return 1\n    return 0\n", "lib.py")
    start, words = {
        "ssh": ([], ["--ranks-hosts", "node1,node2"]),
        "slurm": (["salloc", "-w", "node1,node2"], ["--ranks-via", "slurm"]),
    }[via]
    words += ["-p", "rankrun", "-p", "pytest_cov", "--cov=lib", "--basetemp=base", "-rs"]
    prefix = cluster.command("login", start, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    result = cli.run(*words, prefix=prefix, command=[sys.executable, "-m", "pytest"])
    for part in (
        "2 failed, 2 passed, 1 skipped",
        "AssertionError: the cause",
        "printed on node2",
        "rank 1 on node2 was killed by SIGSEGV",
        "needs 32 GPUs on node",
    ):
        assert part in result.stdout, result
    assert ["TOTAL", "4", "0", "100%"] in [line.split() for line in result.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_framework_is_started_for_the_test(suite, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    suite.write(
        """
        import jax

        @pytest.mark.ranks(2, framework="jax")
        def test_it(rank):
            assert (jax.process_index(), jax.process_count()) == (rank, 2)
            assert "torch" not in sys.modules
        """
    )
    assert suite.run().outcomes == {"test_it": "passed"}


@pytest.mark.parametrize(
    ("option", "around"), [("--ranks-hosts=node1,node2", ()), ("--ranks-via=slurm", ("salloc", "-Q", "-N2"))]
)
def test_pytest_runs_a_tests_ranks_on_the_nodes(cli, lab, option, around):
    source = """
        import socket, pytest

        @pytest.mark.ranks(2, backend=None)
        def test_where(rank):
            assert socket.gethostname() == f"node{rank + 1}"
    """
    words = ["-m", "pytest", option, "--basetemp=base", cli.write(source, "test_nodes.py")]
    assert "1 passed" in cli.python(*words, prefix=lab.command("login", around)).ok().stdout
