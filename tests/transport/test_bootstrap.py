"""A node whose agent cannot start is explained, over both connectors. The nodes are this machine."""

import shutil
import sys
from pathlib import Path

import pytest

import rankrun
from rankrun._base.errors import AGENT_EXPLAINED
from rankrun._model.options import Options
from rankrun._transport.bootstrap import Ended, diagnosis

each_connector = pytest.mark.parametrize(
    "way",
    [
        pytest.param(("--hosts=localhost",), id="stdio"),
        pytest.param(
            ("--via=queue", """--cmd=sh -c 'exec "$@"'""", "--local-addr=127.0.0.1"), id="dial-back"
        ),
    ],
)


def refusal(cli, way, file, old, new):
    """Runs a job on a node with a copy of rankrun in which one file is changed, and gives the cause."""
    copy = Path(shutil.copytree(Path(rankrun.__file__).parent, cli.folder / "other/rankrun"))
    text = (copy / file).read_text()
    assert old in text
    (copy / file).write_text(text.replace(old, new))
    python = cli.folder / cli.write(f'#!/bin/sh\nPYTHONPATH={copy.parent} exec {sys.executable} "$@"', "py")
    python.chmod(0o755)
    result = cli.run(*way, f"--python={python}", "--log-dir=logs", "--no-python", "true")
    assert result.returncode == 125 and "Traceback" not in result.stderr, result
    [cause] = cli.report()["causes"]
    return cause["message"]


@each_connector
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(
            ("_wire/messages.py", "    ranks: list[int]\n", "    ranks: list[int]\n    new: int\n"), id="job"
        ),
        pytest.param(("_wire/survey.py", "    peer: str", "    new: int\n    peer: str"), id="survey"),
        pytest.param(("_boot.py", "def build(", "def _build("), id="first-release"),
    ],
)
def test_another_build_of_this_version_is_named(cli, way, change):
    assert f"another build of {rankrun.__version__}, with other messages" in refusal(cli, way, *change)


@each_connector
def test_the_version_is_read_from_its_public_name(cli, way):
    message = refusal(cli, way, "__init__.py", "del TYPE_CHECKING", '__version__ = "9.9"')
    assert f"it has rankrun 9.9, and this machine has {rankrun.__version__}" in message


def test_an_agents_own_explanation_is_passed_on_as_it_is(cli):
    without_ticket = """--cmd=sh -c 'sed /^export/d "$2" | sh -s "$3"'"""
    result = cli.run("--via=queue", without_ticket, "--local-addr=127.0.0.1", "--log-dir=logs", "-c", "pass")
    assert result.returncode == 125, result
    [cause] = cli.report()["causes"]
    assert "did not pass on RANKRUN_TICKET" in cause["message"] and "status" not in cause["message"]


def test_the_status_and_not_the_wording_marks_an_explanation():
    assert diagnosis(Ended(0, AGENT_EXPLAINED, "Any words."), Options()) == "Any words."
    assert diagnosis(Ended(0, 1, "the wrapper failed"), Options()).startswith("rankrun's agent there ended")
