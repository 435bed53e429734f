"""Rank sets and merged stacks."""

import pytest

from rankrun._model import stack_groups
from rankrun._model.frame import Frame
from rankrun._wire.messages import Stack

OWN = Frame("/home/me/train.py", 88, "step", "loss.backward()")


def library(line):
    return Frame("/env/lib/python3.11/site-packages/torch/x.py", line, f"inner{line}", "")


@pytest.mark.parametrize(
    "ranks, text",
    [
        ([3], "3"),
        ([1, 0, 1], "0-1"),
        ([*range(7), *range(8, 64)], "0-6,8-63"),
        (range(0, 8192, 2), "0,2,4,6,8,10,12,14,16,18,...,8190 (4096 ranks)"),
    ],
)
def test_rank_set(ranks, text):
    assert stack_groups.rank_set(ranks) == text


def test_the_minority_comes_first_and_folded_frames_do_not_split_a_place():
    seen = [Stack(rank, "answered", [OWN, library(rank + 1), library(99)]) for rank in range(64) if rank != 7]
    odd, usual = stack_groups.merge([*seen, Stack(7, "busy", [OWN])])
    assert (odd.ranks, stack_groups.describe(odd)[0]) == ([7], "holding the GIL at train.py:88 in step")
    clause, stack = stack_groups.describe(usual)
    assert (stack_groups.rank_set(usual.ranks), clause) == ("0-6,8-63", "at train.py:88 in step")
    assert "[1 frame in torch]" in stack and "inner99" in stack and "inner1" not in stack


def test_an_installed_program_is_not_folded_away():
    clause, stack = stack_groups.describe(stack_groups.Place([0], "answered", [library(1), library(2)]))
    assert clause == "at x.py:2 in inner2" and "inner1" in stack


def test_a_deep_stack_loses_its_middle():
    frames = [OWN._replace(line=line) for line in range(1, 1001)]
    stack = stack_groups.stack_text(frames)
    assert "line 1," in stack and "line 1000," in stack and len(stack.splitlines()) < 70
