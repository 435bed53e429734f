"""What is preloaded for a program. Nothing here runs one."""

import random
import subprocess
import sys
import sysconfig
from pathlib import Path
from textwrap import dedent

import pytest
from rankrun._plan.warmth import for_program, libraries, modules

from rankrun._model.options import Options
from rankrun._model.program import Program

pytestmark = pytest.mark.torch  # only what is installed is preloaded

DYNAMO = "torch._dynamo"
SET = "os.environ['OMP_NUM_THREADS'] = '2'"
BAD = f"import os\ndef bad():\n {SET}"
TRAIN = "torch.optim.SGD([])"


@pytest.fixture
def plan(tmp_path):
    def plan(code, files=None, *, program=None, **options):
        for name, text in {"main.py": "import os, sys\n" + dedent(code), **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return for_program(program or Program("script", "main.py", []), Options(**options), str(tmp_path))

    return plan


WARM = [
    "import torch",
    "import torch.nn.functional as F",
    "from torch import *",
    "import argparse\nargs = argparse.ArgumentParser().parse_args()\nimport torch",
    "def main():\n import torch\nif __name__ == '__main__':\n main()",
    "def main():\n import torch\nsys.exit(main())",
    f"def main():\n import torch\n {SET}\nmain()",
    "import fire\ndef main():\n import torch\nfire.Fire(main)",
    "import click\n@click.group()\ndef cli(): pass\n@cli.command()\ndef go():\n import torch\ncli()",
    "class Job:\n def run(self):\n  import torch\nJob().run()",
    "import asyncio\nasync def main():\n import torch\nasyncio.run(main())",
    "if sys.argv[1:]:\n import torch",
    "try:\n import torch\nexcept ImportError:\n torch = None",
    "try:\n import no_such_module\nexcept ImportError:\n pass\nimport torch",
    "os.environ.setdefault('MASTER_ADDR', 'localhost')\nos.environ['MASTER_PORT'] = '1'\nimport torch",
    "os.environ.update(RANK='0')\nos.environ.update({'NCCL_DEBUG': 'INFO'})\nimport torch",
    "KEY = 'MASTER_ADDR'\nos.environ[KEY] = 'a'\nimport torch",
    "rank = int(os.environ['RANK']) + int(os.environ.get('X', 0)) + int(os.getenv('Y'))\nimport torch",
    "print(os.environ, dict(os.environ), {**os.environ}, 'A' in os.environ, sys.path[0])\nimport torch",
    "for name in os.environ:\n print(f'{sys.path}')\nimport torch",
    "env = os.environ.copy()\nenv['OMP_NUM_THREADS'] = '2'\nimport torch",
    "import subprocess\nsubprocess.run(['true'], env=os.environ)\nimport torch",
    "env = os.environ\nprint(env['RANK'])\nimport torch",
    f"def unused():\n {SET}\nimport torch",
    f"def later():\n {SET}\nimport torch\nlater()",
    f"import torch\n{SET}",
    f"if sys.platform == 'win32':\n {SET}\nimport torch",
    "import importlib\ntorch = importlib.import_module('torch')",
    "__import__('torch')",
    "if hasattr(os, 'fork') and getattr(sys, 'frozen', False):\n pass\nimport torch",
    "import rankrun\nrankrun.init()",
    "import yaml, tqdm, pandas\nimport torch",
    "from mpi4py import MPI\nimport torch",
    "import httpx, zmq\nimport torch",
    "sys.path.append('/home/author/project')\nimport torch",
    "def show(**given): pass\nshow(**os.environ)\nimport torch",
]

COLD = [
    "print('hello')",
    "def unused():\n import torch",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n import torch",
    f"{SET}\nimport torch",
    "os.environ['ANYTHING'] = '1'\nimport torch",
    "os.environ[sys.argv[1]] = '1'\nimport torch",
    "KEY = 'RANK'\nif sys.argv:\n KEY = 'TORCH_LOGS'\nos.environ[KEY] = '1'\nimport torch",
    "del os.environ['OMP_NUM_THREADS']\nimport torch",
    "os.environ.pop('OMP_NUM_THREADS')\nimport torch",
    "os.environ.update(OMP_NUM_THREADS='2')\nimport torch",
    "os.environ.update(**settings)\nimport torch",
    "os.environ.update(settings)\nimport torch",
    "os.environ.update({**settings})\nimport torch",
    "os.environ |= {'A': 'b'}\nimport torch",
    "os.environ['PATH'] += ':a'\nimport torch",
    "a, os.environ['A'] = 1, 'b'\nimport torch",
    "os.environ.clear()\nimport torch",
    "os.environb[b'A'] = b'1'\nimport torch",
    "os.putenv('OMP_NUM_THREADS', '2')\nimport torch",
    "from os import environ as e\ne['A'] = '1'\nimport torch",
    "from os import *\nenviron['A'] = '1'\nimport torch",
    "env = os.environ\nenv['A'] = '1'\nimport torch",
    "(env := os.environ)['A'] = '1'\nimport torch",
    "getattr(os, 'environ')['A'] = '1'\nimport torch",
    "getattr(os, 'envi' + 'ron')['A'] = '1'\nimport torch",
    "vars(os)['environ']['A'] = '1'\nimport torch",
    "os.__dict__['environ']['A'] = '1'\nimport torch",
    "sys.modules['os'].environ['A'] = '1'\nimport torch",
    "__import__('os').environ['A'] = '1'\nimport torch",
    "def put(env):\n env['A'] = '1'\nput(os.environ)\nimport torch",
    "def put(env=os.environ):\n env['A'] = '1'\nput()\nimport torch",
    "def get():\n return os.environ\nget()['A'] = '1'\nimport torch",
    "[os.environ.setdefault(k, '1') for k in names]\nimport torch",
    "list(map(os.putenv, names, values))\nimport torch",
    "from unittest import mock\nwith mock.patch.dict('os.environ', A='1'):\n import torch",
    f"def setup():\n {SET}\nsetup()\nimport torch",
    f"def a():\n b()\ndef b():\n {SET}\na()\nimport torch",
    f"def a():\n b()\njobs = [a]\ndef b():\n {SET}\njobs[0]()\nimport torch",
    f"def setup():\n {SET}\nglobals()['setup']()\nimport torch",
    f"def main():\n import torch\n{SET}\nmain()",
    f"def main():\n import torch\njobs = [main]\n{SET}\njobs[0]()",
    f"def main():\n import torch\n yield\njob = main()\n{SET}\nnext(job)",
    f"def maybe():\n if x:\n  return\n import torch\nmaybe()\n{SET}\nimport torch",
    f"if x:\n import torch\nelse:\n {SET}\n import torch",
    f"x and __import__('torch')\n{SET}\nimport torch",
    f"class Setup:\n {SET}\nimport torch",
    f"class Base:\n def __init__(self):\n  {SET}\nclass Job(Base): pass\nJob()\nimport torch",
    f"class Base:\n def __init_subclass__(cls):\n  {SET}\nclass Job(Base): pass\nimport torch",
    f"def now(f):\n f()\n@now\ndef setup():\n {SET}\nimport torch",
    f"import contextlib\n@contextlib.contextmanager\ndef c():\n {SET}\n yield\nwith c():\n import torch",
    "setup = lambda: os.putenv('A', '1')\nsetup()\nimport torch",
    "sys.path.insert(0, 'vendor')\nimport torch",
    "sys.path.append('made/later')\nimport generated\nimport torch",
    "held = {'env': os.environ}\nheld['env']['A'] = '1'\nimport torch",
    "os.system('pip install -U torch')\nimport torch",
    "import subprocess\nsubprocess.run([sys.executable, '-m', 'pip', 'install', name])\nimport torch",
    "sys.path = ['vendor'] + sys.path\nimport torch",
    "sys.path[:0] = ['vendor']\nimport torch",
    "sys.modules['numpy'] = None\nimport torch",
    "sys.stderr = open('log', 'w')\nimport torch",
    "os.chdir('elsewhere')\nimport torch",
    "os.sched_setaffinity(0, {0})\nimport torch",
    "exec(open('settings').read())\nimport torch",
    "import importlib\nimportlib.import_module(sys.argv[1])\nimport torch",
    "from dotenv import load_dotenv\nload_dotenv()\nimport torch",
]


@pytest.mark.parametrize("code", WARM)
def test_ordinary_programs_get_torch(plan, code):
    warmth, why = plan(code)
    assert "torch" in warmth.steps, why


@pytest.mark.parametrize("code", COLD)
def test_programs_that_could_tell_start_cold(plan, code):
    assert plan(code)[0].steps == []


def test_only_what_comes_before_a_change_is_preloaded(plan):
    warmth, why = plan(f"import numpy\n{SET}\nimport torch")
    assert (warmth.steps, warmth.exact) == (["numpy"], True)
    assert "OMP_NUM_THREADS (main.py, line 3)" in why


def test_steps_keep_the_programs_order_and_form(plan):
    warmth, _ = plan("import numpy.linalg\nfrom torch.nn import Linear")
    assert warmth.steps == ["numpy", "numpy.linalg", "torch", "torch.nn", "torch.nn:Linear"]
    assert not warmth.exact


def test_parts_with_side_effects_are_left_to_the_ranks(plan):
    code = (
        "import torch.testing._internal.common_utils\nfrom torch.utils import tensorboard\nimport lightning"
    )
    assert plan(code)[0].steps == ["torch", "torch.utils"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("torch.ones(1)", False),
        ("import re\nre.compile('')", False),
        (f"def unused():\n {TRAIN}", False),
        (TRAIN, True),
        ("torch.compile(print)", True),
        ("from torch.nn.parallel import DistributedDataParallel as DDP\nDDP(model)", True),
        (f"os.environ['MY_SETTING'] = '1'\n{TRAIN}", True),
        (f"os.environ['TORCHELASTIC_RUN_ID'] = '1'\n{TRAIN}", True),
        (f"sys.path.append(folder)\n{TRAIN}", True),
        (f"os.environ['TORCHDYNAMO_VERBOSE'] = '1'\n{TRAIN}", False),
        (f"{TRAIN}\nos.environ[name] = '1'", False),
        (f"sys.path.append(folder)\nimport not_found_here\n{TRAIN}", False),
    ],
)
def test_dynamo_is_preloaded_when_needed_and_safe(plan, code, expected):
    assert (DYNAMO in plan("import torch\n" + code)[0].steps) == expected


@pytest.mark.slow
def test_every_variable_that_dynamo_reads_is_known():
    code = """
        import os, torch
        class Watched(type(os.environ)):
            def __getitem__(self, name):
                print(name)
                return super().__getitem__(name)
        os.environ.__class__ = Watched
        import torch._dynamo
    """
    read = subprocess.check_output([sys.executable, "-c", dedent(code)], text=True, timeout=120).split()
    assert read
    assert {name for name in read if not libraries.dynamo_may_read(name)} == set()


@pytest.mark.parametrize(
    ("code", "files", "warm"),
    [
        ("import model", {"model.py": "import torch"}, True),
        ("from pkg import a", {"pkg/a.py": "from .b import c", "pkg/b.py": "import torch"}, True),
        ("import space.deep.a", {"space/deep/a.py": "from .. import b", "space/b.py": "import torch"}, True),
        ("import a", {"a.py": "import b\nimport torch", "b.py": "import a"}, True),
        ("import a\nimport torch", {"a.py": f"import os\nif __name__ == '__main__':\n {SET}"}, True),
        ("from a import good\ngood()\nimport torch", {"a.py": f"{BAD}\ndef good(): pass"}, True),
        ("import a\nimport torch", {"a.py": f"import os\n{SET}"}, False),
        ("import pkg.a", {"pkg/__init__.py": f"import os\n{SET}", "pkg/a.py": "import torch"}, False),
        ("import a\na.bad()\nimport torch", {"a.py": BAD}, False),
        ("import a\ngetattr(a, name)()\nimport torch", {"a.py": BAD}, False),
        ("from a import *\nbad()\nimport torch", {"a.py": BAD}, False),
        (
            "from a import job\njob.go()\nimport torch",
            {"a.py": f"{BAD}\nclass J:\n go = bad\njob = J()"},
            False,
        ),
        ("import a\nimport torch", {"a.py": "def ("}, False),
        ("import yaml\nimport torch", {"yaml.py": f"import os\n{SET}"}, False),
        ("import torch", {"torch.py": ""}, False),
    ],
)
def test_the_programs_own_modules_are_followed(plan, code, files, warm):
    warmth, why = plan(code, files)
    assert warmth.steps == (["torch"] if warm else []), why


@pytest.mark.parametrize(
    ("library", "steps"),
    [
        ("import torch", ["torch"]),
        (f"import os\n{SET}\nimport torch", []),
        ("def to_tensor():\n import torch\nconverters = [to_tensor]", []),
    ],
)
def test_unknown_libraries_are_followed(plan, tmp_path, library, steps):
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert plan("import rare", {"site-packages/rare.py": library}, env=env)[0].steps == steps


@pytest.mark.parametrize(
    "change",
    [
        "sys.path.append('lib')",
        "sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), 'lib'))",
        "sys.path.insert(1, os.getcwd() + '/lib')",
        "import os.path as osp\nsys.path.append(osp.realpath(osp.join('lib', os.pardir, 'lib')))",
        "from pathlib import Path\nP = Path(__file__).resolve().parents[0] / 'lib'\nsys.path.append(str(P))",
        "import pathlib\nif x:\n sys.path.insert(0, str(pathlib.Path(__file__).parent / 'lib'))",
    ],
)
@pytest.mark.parametrize(
    ("files", "steps"),
    [
        ({"lib/model.py": f"import torch\n{TRAIN}", "lib/json/data.txt": ""}, ["torch", DYNAMO]),
        ({"lib/model.py": f"import os\n{SET}"}, []),
        ({"lib/model.py": "", "lib/numpy/__init__.py": ""}, []),
        ({"lib/model.py": "", "lib/mpmath.py": ""}, []),
    ],
    ids=["harmless", "sets a variable", "hides a known library", "hides another"],
)
def test_a_folder_added_to_the_path_is_looked_into(plan, change, files, steps):
    assert plan(f"{change}\nimport model\nimport torch", files)[0].steps == steps


def test_a_large_library_is_read_to_its_end_only_if_that_matters(plan, tmp_path):
    files = {
        "site-packages/big.py": "#" * 200_000 + "\nimport last",
        "site-packages/last.py": f"import os\n{SET}",
    }
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert "OMP_NUM_THREADS" in plan("import big\nimport torch", files, env=env)[1]
    assert "nothing that is worth preloading" in plan("import big", files, env=env)[1]


def test_too_much_code_starts_cold(plan):
    warmth, why = plan("import big\nimport torch", {"big.py": "#" * modules.BUDGET})
    assert warmth.steps == []
    assert "too much code" in why


def test_deep_nesting_starts_cold(plan):
    chain = "".join(f"def f{n}(): f{n + 1}()\n" for n in range(2000))
    assert plan(f"{chain}f0()\nimport torch")[0].steps == []


@pytest.mark.parametrize(
    "program",
    [
        Program("module", "pkg", []),
        Program("module", "pkg.train", []),
        Program("script", "app", []),
        Program("code", "import torch", []),
    ],
)
def test_every_kind_of_python_program(plan, program):
    main = "if __name__ == '__main__':\n import torch"
    files = {"pkg/__init__.py": "", "pkg/__main__.py": main, "pkg/train.py": main, "app/__main__.py": main}
    assert plan("", files, program=program)[0].steps == ["torch"]


def test_options_decide_first(plan):
    assert plan("import rankrun\nrankrun.init()", framework="jax")[0].steps == []
    assert plan("import torch", cold=True)[0].steps == []
    assert plan("import torch", program=Program("command", "main.py", []))[0].steps == []
    assert plan("import numpy", preload=("json", "numpy"))[0].steps == ["numpy", "json"]
    warmth, why = plan(f"{SET}\nimport torch", preload=("torch",))
    assert (warmth.steps, warmth.exact) == (["torch"], True)
    assert "--preload" in why


def test_another_interpreter_may_have_any_module(plan):
    assert plan("import only_there\nimport torch", python="/another/python")[0].steps == []
    assert plan("import torch", python="/another/python")[0].steps == ["torch"]


@pytest.mark.parametrize(("library", "steps"), [("lightning", ["torch"]), ("comet_ml, torch", [])])
def test_known_libraries_count_where_they_are_installed(plan, tmp_path, library, steps):
    files = {"site-packages/lightning.py": "", "site-packages/comet_ml.py": ""}
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert plan(f"import {library}", files, env=env)[0].steps == steps


def test_planning_runs_nothing(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "pkg/train.py").write_text("import torch")
    code = """
        import os, sys
        from rankrun._plan import warmth
        from rankrun._model import options
        from rankrun._model.program import Program
        assert "ast" not in sys.modules
        request = Program("module", "pkg.train", []), options.Options(), os.getcwd()
        assert warmth.for_program(*request)[0].steps and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", dedent(code)], cwd=tmp_path, check=True, timeout=60)


def test_any_real_module_can_be_read(tmp_path):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for file in random.Random(0).sample(files, 30):
        (tmp_path / "main.py").write_bytes(file.read_bytes())
        assert for_program(Program("script", "main.py", []), Options(), str(tmp_path))[1], file
