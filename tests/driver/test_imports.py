"""The report's `start`, and the line about a lost import."""

import json
import time
from dataclasses import asdict

import pytest

from rankrun._driver.imports import ImportTally, LostImportNote
from rankrun._driver.join import vetting
from rankrun._model.report import FORMAT, Report, WarmStart, report_from
from rankrun._wire.codec import UP
from rankrun._wire.messages import Imported

WHY = "train.py:3 writes a file before it"
LINE = f"rankrun: each rank imported big itself (1.4 s), since {WHY}"
SEND = f"""
import os
from rankrun._rank.link import AgentLink
from rankrun._wire.rank_messages import Imported
link, attempt = AgentLink.current, os.environ["TORCHELASTIC_RESTART_COUNT"]
link.send(Imported(link.rank, ["shared", f"rank{{link.rank}}", f"attempt{{attempt}}"], "big", 1.4, {WHY!r}))
"""


def summary(*messages):
    tally = ImportTally()
    for message in messages:
        tally.add(message)
    return tally.summary()


def test_preloaded_is_what_every_rank_that_reported_found():
    assert summary() == WarmStart([], "")
    news = [Imported(0, ["torch"]), Imported(5, ["torch", "numpy", "yaml"]), Imported(0, ["numpy"])]
    assert summary(*news) == WarmStart(["numpy", "torch"], "")
    assert summary(*news, Imported(1, [])).preloaded == []


def test_each_lost_import_is_listed_once_and_the_largest_first():
    start = summary(
        Imported(0, [], "yaml", 0.03),
        Imported(0, [], "scipy", 0.5, "it is new", passing=True),
        Imported(0, [], "torch", 1.2, WHY),
        Imported(1, [], "torch", 1.4, WHY),
        Imported(2, [], "torch", 1.5),
    )
    assert start.why == f"torch (1.4 s): {WHY}; scipy (0.5 s, in this run only): it is new; yaml (0.03 s)"


def test_the_text_is_one_line_of_bounded_length():
    why = summary(*(Imported(0, [], f"m{n}" * 500, 1, "a\n" * 5000 + "end") for n in range(100))).why
    assert len(why) < 4000 and "\n" not in why and why.endswith("a end; and 92 more (92.0 s)")


def test_only_the_first_large_and_lasting_loss_is_told():
    note, said = LostImportNote(), []
    for seconds, why, passing in [(0.9, WHY, False), (2, "", False), (3, WHY, True), *[(1, WHY, False)] * 2]:
        note.consider(Imported(0, [], "big", seconds, why, passing), said.append)
    assert said == [f"each rank imported big itself (1.0 s), since {WHY}"]


def test_the_news_of_1024_joined_nodes_is_cheap():
    names, tally, began = [f"library{n}" for n in range(100)], ImportTally(), time.process_time()
    for rank in range(8192):
        news = Imported(rank, names, "big", 1.4, WHY)
        assert vetting.is_sound(news, UP, {rank})
        tally.add(news)
    assert len(tally.summary().preloaded) == 100 and time.process_time() - began < 2
    assert not vetting.is_sound(Imported(0, ["torch", ["nested"]]), UP, {0})


def test_a_stored_report_opens_with_or_without_it():
    report = Report(FORMAT, "ok", 0, [], [], [], WarmStart(["torch"], WHY))
    stored = json.loads(json.dumps(asdict(report)))
    assert report_from(stored) == report
    del stored["start"]
    assert report_from(stored).start is None


def test_a_job_reports_its_last_attempt_and_has_one_line(cli):
    code = f"{SEND}assert attempt == '1'"
    result = cli.run("-n", 3, "--max-restarts=1", "--log-dir=logs", "-c", code).ok()
    start = cli.report()["start"]
    assert {"attempt1", "shared"} <= set(start["preloaded"])
    assert not {"attempt0", "rank0"} & set(start["preloaded"])
    assert start["why"].startswith(f"big (1.4 s): {WHY}") and start["why"].count("big") == 1
    assert result.stderr.splitlines().count(LINE) == 1


def test_joined_nodes_have_the_same(cli, port):
    words = ["--nnodes=2", f"--master-port={port}", "-c", SEND]
    nodes = [cli.start(f"--node-rank={node}", f"--log-dir=logs{node}", *words) for node in (0, 1)]
    assert [node.wait().ok().stderr.count(LINE) for node in nodes] == [1, 0]
    first, second = (cli.report(f"logs{node}")["start"] for node in (0, 1))
    assert first == second and "shared" in first["preloaded"] and "rank0" not in first["preloaded"]


def test_a_test_session_has_one_line(cli):
    body = "".join(f"    {line}\n" for line in SEND.splitlines())
    marks = "@pytest.mark.parametrize('_', range(3))\n@pytest.mark.ranks(2, backend=None)"
    cli.write(f"import pytest\n{marks}\ndef test_it(_):\n{body}", "test_it.py")
    assert cli.python("-m", "pytest", "-s", "test_it.py").ok().stderr.count(LINE) == 1


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--cold", "-c", "pass"], "--cold was given"),
        (["--no-python", "true"], "the program is a command"),
        (["--virtual-local-rank", "-c", "pass"], "--virtual-local-rank gives each rank its own GPU"),
    ],
)
def test_a_cold_job_says_why(cli, words, why):
    cli.run("--log-dir=logs", *words, env={"CUDA_VISIBLE_DEVICES": None}).ok()
    start = cli.report()["start"]
    assert start["preloaded"] == [] and start["why"].startswith(why)
