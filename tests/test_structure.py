"""The shape of the package: what is public, and which part may import which."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter

import pytest
from support.running import ROOT

import rankrun
from rankrun._model.options import Options

SOURCE = ROOT / "src/rankrun"
# From the bottom up. A part imports only those on earlier lines.
LAYERS = """
    _base
    _model
    _wire
    _environ _records
    _shipping
    _rank
    _warm
    _agent
    _boot
    _transport
    _plan
    _driver
    _observers
    _launcher
    _cli _testing
    testing compat __main__
"""
HEIGHTS = {part: height for height, line in enumerate(LAYERS.strip().splitlines()) for part in line.split()}
FRONT_DOORS = [part for part in HEIGHTS if HEIGHTS[part] > HEIGHTS["_observers"]]
TREES = {
    ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_bytes()
    )
    for file in SOURCE.rglob("*.py")
}

# Each of these is a promise to users. None may go, and a new one needs a reason.
PUBLIC = {
    "rankrun": "JobFailed Launcher Placement Report current init patience preempted",
    "rankrun.testing": "ranks",
    "rankrun.compat.espnet": "get_parser main",
    "rankrun.compat.fairseq": "call_main distributed_init infer_init_method",
    "rankrun.compat.launch": "main",
    "rankrun.compat.modelscope": "DistributedTestCase",
    "rankrun.compat.monai": "DistCall DistTestCase TimedCall",
    "rankrun.compat.multiprocessing": "spawn start_processes",
    "rankrun.compat.paddle": "TestCollectiveAPIRunnerBase TestDistBase runtime_main",
    "rankrun.compat.torch_testing": "MultiProcessTestCase",
    "rankrun.compat.torchrun": (
        "LaunchConfig elastic_launch get_args_parser main parse_args parse_min_max_nnodes run"
    ),
}


def imports_of(module):
    """The modules that it imports: anywhere in the file, and also by naming one in a string."""
    tree = TREES[module]
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [base + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
            names += re.findall(r"rankrun\._[\w.]+", node.value)
    found = set()
    for name in names:
        while name and name not in TREES:
            name = name.rpartition(".")[0]
        found.add(name)
    return found - {module, "rankrun", ""}


def part_of(module):
    return module.split(".")[1]


# The package's face loads any public name on demand, and is itself loaded by all.
IMPORTS = {module: imports_of(module) for module in TREES if module != "rankrun"}
EDGES = [(module, other) for module, others in IMPORTS.items() for other in sorted(others)]


def test_imports_in_functions_and_strings_are_seen():
    assert "rankrun._agent.stack_sampler" in IMPORTS["rankrun._agent.attempt"]
    assert "rankrun._agent.main" in IMPORTS["rankrun._boot"]


def test_imports_between_parts_point_one_way():
    crossing = [(module, other) for module, other in EDGES if part_of(module) != part_of(other)]
    assert [pair for pair in crossing if HEIGHTS[part_of(pair[1])] >= HEIGHTS[part_of(pair[0])]] == []


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_front_doors_use_the_driver_only_through_its_api():
    inner = [pair for pair in EDGES if part_of(pair[0]) in FRONT_DOORS and part_of(pair[1]) == "_driver"]
    assert {other for _, other in inner} == {"rankrun._driver.api"}, inner


def test_the_root_has_only_the_face_and_the_boot_file():
    assert {file.stem for file in SOURCE.glob("*.py")} == {"__init__", "__main__", "_boot", "testing"}


def test_every_folder_and_file_says_what_it_is_for():
    assert [module for module, tree in TREES.items() if not ast.get_docstring(tree)] == []
    assert all((file.parent / "__init__.py").exists() for file in SOURCE.rglob("*.py"))


def test_no_class_name_stands_for_two_things():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_public_modules_are_those_listed():
    files = [file.relative_to(SOURCE.parent).with_suffix("").parts for file in SOURCE.rglob("*.py")]
    modules = [[part for part in parts if part != "__init__"] for parts in files]
    public = {".".join(parts) for parts in modules if not any(part.startswith("_") for part in parts)}
    assert public == {*PUBLIC, "rankrun.compat"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_those_listed(name, monkeypatch):
    monkeypatch.setattr("rankrun.compat._torch_testing.starting.start_template", lambda: None)
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(getattr(module, public).__doc__ for public in module.__all__)


def test_the_launcher_takes_every_option():
    keywords = set(inspect.signature(rankrun.Launcher).parameters)
    assert keywords - {"backend"} == set(Options._fields) - {"submitted"}


@pytest.mark.parametrize(
    ("module", "later"),
    [
        ("rankrun", []),
        ("rankrun._testing.pytest.plugin", []),
        (
            "rankrun._cli.run",
            ["rankrun._wire.messages", "rankrun._driver.spec", "dataclasses"],
        ),  # loaded while the agent boots
        ("rankrun._agent.main", []),
        ("rankrun._rank.main", ["rankrun._wire.messages"]),
    ],
)
def test_nothing_heavy_is_loaded_early(module, later):
    heavy = {"torch", "numpy", "cloudpickle", *later}
    code = f"import sys, {module}; print(*{heavy} & set(sys.modules))"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout.split() == []
