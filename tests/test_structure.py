"""The shape of the package: what is public, and which part may import which."""

import ast
import importlib
import inspect
import subprocess
import sys

import pytest
from support.running import ROOT

import rankrun
from rankrun._model.options import Options

SOURCE = ROOT / "src/rankrun"
# From the bottom up. A part imports only those on earlier lines.
LAYERS = """
    _version _errors _lazy _numbers _text _files _cuts _proc _state _symptoms _job_variables _report _wire
    _kernel _boot
    _stacks _registry _environ
    _ledger _places _rank
    _template
    _agent
    _resident _plan
    _transport _submit
    _driver
    _hangs
    _live _launcher
    _testing _cli
    _pytest testing compat __main__
    __init__
"""
HEIGHTS = {part: height for height, line in enumerate(LAYERS.strip().splitlines()) for part in line.split()}

# Each of these is a promise to users. None may go, and a new one needs a reason.
PUBLIC = {
    "rankrun": "JobFailed Launcher Placement Report current init patience preempted",
    "rankrun.testing": "ranks",
    "rankrun.compat.espnet": "get_parser main",
    "rankrun.compat.fairseq": "call_main distributed_init infer_init_method",
    "rankrun.compat.launch": "main",
    "rankrun.compat.modelscope": "DistributedTestCase",
    "rankrun.compat.monai": "DistCall DistTestCase TimedCall",
    "rankrun.compat.paddle": "TestCollectiveAPIRunnerBase TestDistBase runtime_main",
    "rankrun.compat.torchrun": "main",
}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(base + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "rankrun" and len(name) > 1)


def test_imports_point_one_way():
    upward = [
        f"{file.relative_to(SOURCE)} imports {part}"
        for file in SOURCE.rglob("*.py")
        for own in [file.relative_to(SOURCE).parts[0].removesuffix(".py")]
        for part in imported_parts(file)
        if part != own and HEIGHTS[part] >= HEIGHTS[own]
    ]
    assert upward == []


def test_the_public_modules_are_those_listed():
    files = [file.relative_to(SOURCE.parent).with_suffix("").parts for file in SOURCE.rglob("*.py")]
    modules = [[part for part in parts if part != "__init__"] for parts in files]
    public = {".".join(parts) for parts in modules if not any(part.startswith("_") for part in parts)}
    assert public == {*PUBLIC, "rankrun.compat"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_those_listed(name):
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
        ("rankrun._cli.run", ["rankrun._wire.messages", "dataclasses"]),  # loaded while the agent boots
        ("rankrun._agent.main", []),
    ],
)
def test_nothing_heavy_is_loaded_early(module, later):
    heavy = {"torch", "numpy", "cloudpickle", *later}
    code = f"import sys, {module}; print(*{heavy} & set(sys.modules))"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout.split() == []
