"""The table of transports is the only code that knows them by name."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from cluster.ways import POD_WAYS, WAYS
from support.running import ROOT

import rankrun
from rankrun._transport.table import TRANSPORTS

PACKAGE = Path(rankrun.__file__).parent


def is_via(node):
    """Whether this is a variable, field or entry that holds a transport's name."""
    name = getattr(node, "id", None) or getattr(node, "attr", None) or ""
    return name.split("_")[-1] == "via" or text_of(getattr(node, "slice", None)) == "via"


def text_of(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def knows_a_name(node):
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        is_equality = any(isinstance(operator, ast.Eq | ast.NotEq) for operator in node.ops)
        is_listed = any(isinstance(side, ast.Tuple | ast.List | ast.Set) for side in sides)
        return any(map(is_via, sides)) and (is_equality or is_listed)
    if isinstance(node, ast.Match):
        return is_via(node.subject)
    if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):
        items = node.keys if isinstance(node, ast.Dict) else node.elts
        return len(TRANSPORTS.keys() & set(map(text_of, items))) > 1
    return False


@pytest.mark.parametrize(
    "code",
    ['plan.via == "ssh"', "self._via != LOCAL", 'via in ("local",)', '{"ssh": 1, "mpi": 2}', 'v["via"] == x'],
)
def test_the_check_below_sees_each_form(code):
    assert any(map(knows_a_name, ast.walk(ast.parse(code))))


def test_nothing_else_compares_or_lists_transports():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "_transport" / "table.py"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if knows_a_name(node)
    ]
    assert found == [], "ask the table for a trait instead"


def test_reading_the_table_imports_no_transport():
    code = "import sys, rankrun._transport.table; print(*(m for m in sys.modules if '_transport.' in m))"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout
    assert said.split() == ["rankrun._transport.table"]


@pytest.mark.parametrize("name", TRANSPORTS)
def test_each_row_has_its_file_and_a_way_in_the_test_cluster(name):
    assert callable(import_module(f"rankrun._transport.{name}").transport)
    assert TRANSPORTS[name].is_local or any(way.endswith(name) for way in WAYS | POD_WAYS)


def test_the_reference_names_every_transport():
    lines = (ROOT / "docs/reference.md").read_text().splitlines()
    [row] = (line for line in lines if line.startswith("| `--via "))
    assert [name for name in TRANSPORTS if f"`{name}`" not in row] == []
