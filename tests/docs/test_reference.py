"""docs/reference.md names everything that a user can give or get."""

import dataclasses
import re

from support.running import ROOT

from rankrun._cli.flags import OWN, TORCHRUN
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.ranks import RankSpec, World, rank_variables
from rankrun._model.report import Cause, Finding, JobRecord, RankReport, Report

TEXT = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
ROWS = [line for line in TEXT.splitlines() if line.startswith("|")]


def quoted(texts):
    """The first word of each piece of code."""
    return {re.split("[ =]", code)[0] for text in texts for code in re.findall("`([^`]+)`", text)}


def test_every_flag_has_a_row_and_every_row_a_flag():
    flags = {name for flag in (*OWN, *TORCHRUN) for name in (flag.name, flag.short) if name}
    assert {word for word in quoted(row.split("|")[1] for row in ROWS) if word.startswith("-")} == flags


def test_every_variable_of_a_rank_is_there():
    rank_spec, world = RankSpec(0, 0, 1, 0, "a"), World("id", 0, 0, 1, 1, "127.0.0.1", 1, ["a:2"])
    names = set(rank_variables(rank_spec, world))
    for framework in FRAMEWORKS.values():
        names |= {*framework.variables(rank_spec, world), *framework.defaults(0)}
    assert names - quoted(ROWS) == set()


def test_every_field_of_the_report_is_there():
    fields = {
        field.name
        for part in (Report, Cause, RankReport, JobRecord, Finding)
        for field in dataclasses.fields(part)
    }
    assert fields - quoted(row.split("|")[1] for row in ROWS) == set()
