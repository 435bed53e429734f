"""How `rankrun top` fits a job to a screen."""

import pytest

from rankrun._cli.live.top.table import lines_of

ROW = {"host": "node1", "state": "running", "cpu_percent": 99.0, "memory_bytes": 3e9, "step": 1200}
ROW |= {"step_seconds": 0.25, "waiting": 0.6, "line": "project/train.py:41", "gpus": []}


def glance(size, odd=None, findings=()):
    ranks = [ROW | {"rank": rank} | (odd or {}).get(rank, {}) for rank in range(size)]
    facts = {
        "id": "job",
        "command": "train.py",
        "seconds": 300,
        "attempt": 1,
        "insight": True,
        "decides": True,
    }
    return facts | {"ranks": ranks, "findings": findings}


def test_a_small_job_is_shown_whole():
    assert lines_of(glance(2, {1: {"waiting": 0.05, "step": None}}), 100, 24) == [
        "job job (2 ranks, 5 min, attempt 2): train.py",
        "",
        "RANK  HOST   STATE     STEP  STEP TIME  WAITING  CPU  MEMORY  LINE",
        "   0  node1  running  1,200     250 ms      60%  99%    3 GB  project/train.py:41",
        "   1  node1  running      -     250 ms       5%  99%    3 GB  project/train.py:41",
    ]


def test_of_many_ranks_those_that_matter_are_shown():
    odd = {700: {"waiting": 0.02}, 800: {"state": "stopped", "waiting": None}}
    lines = lines_of(glance(1000, odd, [{"ranks": [900], "message": "rank 900 leaks"}]), 100, 10)
    assert [line.split()[0] for line in lines[3:8]] == ["0", "700", "800", "900", "+996"]
    assert "(median)" in lines[7] and "60%" in lines[7] and lines[8:] == ["", "* rank 900 leaks"]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 12), (20, 5), (1, 1), (200, 3)])
def test_it_never_overflows_and_ranks_cannot_steer_the_terminal(width, height):
    text = "\x1b]0;title\x07\x1b[2J\x9b\r\n\udcff" + "語" * 60
    odd = {0: {"host": text, "line": f"{text}/data.py:19", "waiting": 0}}
    lines = lines_of(glance(50, odd, [{"ranks": [0], "message": text * 3}] * 20), width, height)
    assert len(lines) <= height and all(line.isprintable() for line in lines)
    assert max(len(line) + line.count("語") for line in lines) <= width
    assert width < 40 or height < 12 or (lines[3].endswith("/data.py:19") and "WAITING" in lines[2])
