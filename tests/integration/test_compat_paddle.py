"""Paddle's test harness runs a real collective, on one node and on two."""

import importlib.util
import sys

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="Paddle is not installed")

WORKER = """
    import paddle
    import paddle.distributed as dist
    from rankrun.compat.paddle import TestCollectiveAPIRunnerBase, runtime_main

    class AllReduce(TestCollectiveAPIRunnerBase):
        def check_pass(self, *args, **kwargs):
            dist.init_parallel_env()
            value = paddle.to_tensor([dist.get_rank() + 1])
            dist.all_reduce(value)
            print("rank", dist.get_rank(), "has", int(value[0]))

    if __name__ == "__main__":
        runtime_main(AllReduce, "allreduce")
"""
CASE = """
    import os, unittest
    from rankrun.compat.paddle import TestDistBase

    class Case(TestDistBase):
        def setUp(self):
            self._init_env()

        def test_all_reduce(self):
            self.check_with_place("worker.py", backend="gloo", need_envs=os.environ)

    unittest.main()
"""


@pytest.fixture
def case(cli):
    cli.write(WORKER, "worker.py")
    return [sys.executable, cli.write(CASE, "case.py")]


def test_on_one_node(cli, case):
    done = cli.run(command=case, env={"CUDA_VISIBLE_DEVICES": "0,1"}).ok()  # a CPU build ignores them
    assert "rank 0 has 3" in done.stdout


def test_on_two_nodes(cli, cluster, case):
    env = {"PADDLE_NNODES": "2", "PADDLE_MASTER": "node1:29555", "CUDA_VISIBLE_DEVICES": ""}
    started = [cli.start(command=case, prefix=cluster.command(node, [], env)) for node in cluster.nodes[:2]]
    lines = [line for process in started for line in process.wait().ok().lines]
    assert sorted(line for line in lines if line.startswith("rank")) == ["rank 0 has 3", "rank 1 has 3"]
