"""Ranks that are forked from a template can use the GPU, through every front door."""

import os
import re

import pytest
from support.nccl_jobs import MARKS, REAL, cards

from rankrun._environ.gpus import visible_gpus

pytestmark = MARKS

DEVICE, BACKEND = ("cuda", "nccl") if REAL else ("cpu", "gloo")


def test_rankrun_counts_the_cards_that_torch_counts():
    assert len(visible_gpus(os.environ)) == cards()


@pytest.mark.parametrize(
    "top",
    ["", "torch.cuda.is_available(); torch.cuda.device_count()", "import torch.utils.cpp_extension"],
    ids=["plain", "the program asks the driver", "a library asks the driver"],
)
def test_a_warm_rank_computes(nccl, top):
    script = nccl.write(
        f"import torch\n{top}\nimport sympy\nones = torch.ones(8, 8, device='{DEVICE}')\n"
        "print((ones @ ones).sum().item())"
    )
    assert nccl.run("-n", 2, "--log-dir", "logs", script).ok().lines == ["512.0", "512.0"]
    start = nccl.report()["start"]
    assert {"torch", "sympy"} <= set(start["preloaded"]), start


def test_a_function_gets_nccl_only_with_a_card_for_each_rank(nccl):
    script = nccl.write(
        f"""
        import rankrun

        def total():
            import torch, torch.distributed as dist
            one = torch.ones(1, device="{DEVICE}")
            dist.all_reduce(one)
            return dist.get_backend(), one.item()

        for ranks in (1, 2):
            print(*rankrun.Launcher(ranks).run(total)[0])
        """
    )
    expected = [f"{BACKEND} 1.0", f"{'nccl' if cards() > 1 else 'gloo'} 2.0"]
    assert nccl.python(script).ok().stdout.splitlines() == expected


def test_the_ranks_of_a_test_are_forked_after_the_collection(nccl):
    source = f"""
        import os, pytest, torch, torch.distributed as dist
        IMPORTED_BY = os.getpid()

        @pytest.mark.ranks(1, gpus={int(REAL)})
        @pytest.mark.parametrize("again", range(2))
        def test_it(again):
            assert os.getpid() != IMPORTED_BY
            assert (dist.get_backend(), torch.ones(2, device="{DEVICE}").sum().item()) == ("{BACKEND}", 2)
    """
    words = ("-m", "pytest", "-p", "rankrun._testing.pytest.plugin", nccl.write(source, "test_it.py"))
    assert "2 passed" in nccl.python(*words, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).ok().stdout


def test_the_doctor_finds_nothing_wrong(nccl):
    result = nccl.run("doctor").ok()
    assert re.search(rf"\bok\b.*{BACKEND}", result.stdout), result
