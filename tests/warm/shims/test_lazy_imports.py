"""Lazy imports mean the same in a warm rank, and do not keep a library from being shared."""

import json
import sys

import pytest
from support.warm_and_cold import project

from rankrun._warm.shims.lazy_imports import stands_for

__all__ = ["project"]
pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")


@pytest.mark.parametrize(
    "statement",
    [
        "import wave",
        "import xml.dom",
        "import xml.dom as dom",
        "from wsgiref import util",
        "from colorsys import rgb_to_hls as convert",
    ],
)
def test_a_lazy_import_stands_for_what_it_becomes_and_nothing_else(statement):
    exec(f"lazy {statement}", scope := {})
    *_, (name, lazy) = scope.items()
    assert not stands_for(lazy, json) and not stands_for(lazy, None)
    assert stands_for(lazy, eval(name, scope))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("import big", "big.VALUE"),
        ("from big import VALUE", "VALUE"),
        ("import big.part", "big.part.VALUE"),
        ("from big import part", "part.VALUE"),
    ],
)
def test_a_library_has_its_effects_at_its_first_use(project, statement, use):
    project.library("big/__init__", "print('loaded'); VALUE = os.environ['SETTING']")
    project.library("big/part", "print('part'); from big import VALUE")
    project.program(f"lazy {statement}", "print('before'); os.environ['SETTING'] = 'set'", f"print({use})")
    for run in project.compare():
        assert run.printed[:2] == ["before", "loaded"] and "big" in run.shared


@pytest.mark.slow
@pytest.mark.parametrize(("line", "shared"), [("futures.{}", {"big"}), ("futures.{} = int", set())])
def test_to_use_a_lazy_name_is_no_patch_and_to_replace_it_is(project, line, shared):
    name = "ProcessPoolExecutor"
    project.library("big", f"from concurrent.futures import {name} as Pool")
    project.program("import concurrent.futures as futures", line.format(name), "import big; print(big.Pool)")
    assert project.compare()[-1].shared == shared


@pytest.mark.slow
def test_a_job_in_which_all_imports_are_lazy(project):
    project.library("big", "print('loaded'); VALUE = 1")
    project.library("unused", "print('never')")
    project.program("import big, unused", "print('before'); print(big.VALUE)")
    for run in project.compare(env={"PYTHON_LAZY_IMPORTS": "all"}):
        assert run.printed == ["before", "loaded", "1"] * 2 and run.shared == {"big"}
