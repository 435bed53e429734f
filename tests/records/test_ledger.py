"""A ledger's states and lines, with no job run."""

import os
import time

import pytest

from rankrun._records.ledger import DISOWNED, SILENCE, Author, Item, Ledger, ledgers_in
from rankrun._records.run_id import new_run_id


@pytest.mark.parametrize(
    ("state", "writer", "quiet", "running"),
    [
        ("leading", {}, 0, True),
        ("following", {}, 2 * SILENCE, True),
        ("ok", {}, 0, False),
        ("failed", {}, 0, False),
        ("leading", {"pid": 2**22 + 1}, 0, False),  # above any pid that Linux gives
        ("leading", {"host": "elsewhere"}, SILENCE / 2, True),
        ("leading", {"host": "elsewhere"}, 2 * SILENCE, False),
        ("leading", {"host": "elsewhere", "requeues": 0}, 0, False),
        ("leading", {"host": "elsewhere", "requeues": 0, "batch": "8"}, 0, True),
    ],
)
def test_whether_the_writer_may_be_running(tmp_path, monkeypatch, state, writer, quiet, running):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    ledger = Ledger(str(tmp_path), new_run_id(), state)
    ledger.add(Author.here()._replace(**writer), [])
    os.utime(ledger.path, (0, time.time() - quiet))
    assert ledgers_in(str(tmp_path)) == [ledger]
    assert ledger.may_be_running() == running


def test_only_the_last_word_on_a_file_inside_the_folder_counts(tmp_path):
    ledger = Ledger(str(tmp_path), new_run_id(), "leading")
    ledger.add(Author.here(), [Item("a", "a"), Item("b", "b"), Item("c", "../c")])
    ledger.add(Author.here(), [Item("a", "a", 5), Item("b", "b", DISOWNED)])
    with open(ledger.path, "a") as file:
        file.write('["d", "d"')
    assert [(item.name, item.size) for item in ledger.items()] == [("a", 5)]
