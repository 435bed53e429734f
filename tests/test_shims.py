"""Every patch of another project, and every use of its private parts, is a shim that is listed and tested."""

import ast
import re

import pytest
from support.running import ROOT

SOURCE = ROOT / "src/rankrun"
FILES = {file.relative_to(SOURCE): ast.parse(file.read_bytes()) for file in sorted(SOURCE.rglob("*.py"))}
SHIMS = [file for file in FILES if "shims" in file.parts and file.name != "__init__.py"]
ROWS = re.findall(r"^\| `(\S+\.py)` \|.*\| (.+) \|$", (ROOT / "docs/patches.md").read_text("utf-8"), re.M)

# Python's manual has these, although they begin with an underscore.
DOCUMENTED = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}  # of a named tuple
DOCUMENTED |= {"_current_frames", "_getframe", "_exit", "_thread"}


@pytest.mark.parametrize("shim", SHIMS, ids=str)
def test_a_shim_has_a_reason_a_row_with_its_versions_and_a_test(shim):
    assert ast.get_docstring(FILES[shim])
    assigned = (node for node in FILES[shim].body if isinstance(node, ast.Assign))
    constants = {ast.unparse(node.targets[0]): node.value for node in assigned}
    assert (str(shim), ast.literal_eval(constants["APPLIES_TO"])) in ROWS
    test = ROOT.joinpath("tests", *(part.lstrip("_") for part in shim.parent.parts), f"test_{shim.name}")
    assert "def test_" in test.read_text("utf-8")


def test_each_row_is_a_shim():
    assert sorted(file for file, _ in ROWS) == sorted(map(str, SHIMS))


def is_private(name):
    return isinstance(name, str) and bool(re.match(r"_[A-Za-z]", name)) and name not in DOCUMENTED


def private_uses(tree):
    """Yields each import, attribute and look-up by a constant name that reaches into something foreign.

    An object's type is not known here. So a name counts as rankrun's own if the file also uses it on
    `self` or `cls`, or defines a function by it, or if its owner is a class of the file or from rankrun.
    """
    nodes = list(ast.walk(tree))
    owners = {"self", "cls", *(node.name for node in nodes if isinstance(node, ast.ClassDef))}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rankrun"):
            owners |= {alias.asname or alias.name for alias in node.names}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if type(node) is ast.Attribute and ast.unparse(node.value) in owners}
    for node in nodes:
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names):
                paths = [f"{getattr(node, 'module', '')}.{one.name}".strip(".").split(".") for one in names]
                found = any(path[0] != "rankrun" and any(map(is_private, path)) for path in paths)
            case (
                ast.Attribute(owner, name)
                | ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(name), *_])
                | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(name))
            ):
                is_own = name in own or ast.unparse(owner) in owners
                found = name == "pythonapi" or (is_private(name) and not is_own)
            case _:
                found = False
        if found:
            yield f"{node.lineno}: {ast.unparse(node)}"


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("import _pytest.runner; from torch._C import Graph; from pytest import _version", 3),
        ("torch._C; self._config._parser; ctypes.pythonapi", 3),
        ("getattr(threading, '_active', {}); vars(case)['_cleanups']", 2),
        ("import _thread; from rankrun._rank import link; link._x; self._x; row._replace(); a.__doc__", 0),
    ],
)
def test_what_counts_as_a_private_use(code, count):
    assert len(list(private_uses(ast.parse(code)))) == count


def test_only_shims_use_private_names_of_other_projects():
    outside = {file: tree for file, tree in FILES.items() if "shims" not in file.parts}
    assert [f"{file}:{use}" for file, tree in outside.items() for use in private_uses(tree)] == []
