"""Whatever a program changes before an import, in any way and at any moment, the import sees it."""

import os
from textwrap import dedent, indent
from typing import NamedTuple

import pytest
from support.warm_and_cold import EFFECT, HEAVY, project

__all__ = ["project"]

# Each sets the variable KEY to "set".
WAYS = [
    "os.environ['KEY'] = 'set'",
    "os.environ.setdefault('KEY', 'set')",
    "os.environ.update(KEY='set')",
    "os.environ |= {'KEY': 'set'}",
    "os.environb[b'KEY'] = b'set'",
    "_, os.environ['KEY'] = 1, 'set'",
    "from os import environ as alias; alias['KEY'] = 'set'",
    "getattr(os, 'envi' + 'ron')['KEY'] = 'set'",
    "vars(sys.modules['os'])['environ']['KEY'] = 'set'",
    "class Setup: os.environ['KEY'] = 'set'",
    "import collections; collections.ChainMap(os.environ)['KEY'] = 'set'",
    "import pkgutil; pkgutil.resolve_name('os:environ')['KEY'] = 'set'",
    "import pickle; pickle.loads(b'\\x80\\x04cos\\nenviron.__setitem__\\n(VKEY\\nVset\\ntR.')",
    "eval('os.environ.update(KEY=\"set\")')",
    "exec(compile('os.environ[\"KEY\"] = \"set\"', 'settings', 'exec'))",
    "import pydoc; pydoc.locate('sets_KEY')",
    "import runpy; runpy.run_module('sets_KEY')",
    "os.environ.update(line.split('=') for line in open(f'{sys.path[0]}/KEY.env').read().split())",
    "import loader; loader.load(f'{sys.path[0]}/KEY.env')",
    "import library_sets_KEY",
    "import threading; thread = threading.Thread(target=os.environ.update, args=[{'KEY': 'set'}])\n"
    "thread.start(); thread.join()",
]
NATIVE_WAYS = [
    "os.putenv('KEY', 'set')",
    "import posix; posix.putenv(b'KEY', b'set')",
    "import ctypes; ctypes.CDLL(None).setenv(b'KEY', b'set', 1)",
]


def write_ways(project, seconds=0.0):
    """Returns a statement and a library for each way."""
    project.library("loader", "def load(file): os.environ.update([open(file).read().strip().split('=')])")
    for number, way in enumerate(WAYS):
        key = f"KEY{number}"
        project.library(f"reader{number}", f"SEEN = os.environ.get('{key}')", seconds=seconds)
        project.library(f"library_sets_{key}", f"os.environ['{key}'] = 'set'")
        project.write(f"app/sets_{key}.py", f"import os; os.environ['{key}'] = 'set'")
        project.write(f"app/{key}.env", f"{key}=set")
        yield way.replace("KEY", key), f"reader{number}"


def test_a_variable_that_is_set_first_applies_to_the_shared_import(project):
    ways = dict(write_ways(project))
    project.program(*(f"{way}\nimport {name}; print({name}.SEEN)" for way, name in ways.items()))
    for run in project.compare():
        assert set(run.printed) == {"set"} and run.shared >= set(ways.values())


@pytest.mark.slow
def test_a_variable_that_is_new_since_the_import_was_learned_applies_too(project):
    ways = dict(write_ways(project, HEAVY))
    steps = (
        f"if sys.argv[1:]:\n{indent(way, ' ')}\nimport {it}; print({it}.SEEN)" for way, it in ways.items()
    )
    project.program(EFFECT, *steps)
    project.run(n=1)
    assert project.run(n=1).shared >= set(ways.values())
    assert set(project.compare("change", n=1)[0].printed) == {"set"}


@pytest.mark.parametrize("way", ["os.environ['KEY'] = 'set'", *NATIVE_WAYS])
def test_native_code_sees_a_variable_that_is_set_first(project, way):
    project.extension("native", 'seen = getenv("KEY");')
    project.library("wrapper", "from native import SEEN")
    project.program(way, "import wrapper; print(wrapper.SEEN)")
    [run] = project.compare(runs=1)
    assert (run.printed, run.shared) == (["set", "set"], {"wrapper"})


class Case(NamedTuple):
    change: str  # what the program does
    library: str  # leaves in SEEN what it has found
    is_shared: bool = False  # it must be, if the program begins with the change
    before: str = ""  # what the program does first in any case


TWO_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
SET, GET = "os.environ['LIB_MODE'] = 'set'", "SEEN = os.environ.get('LIB_MODE')"
GIVEN = "SEEN = os.environ.get('GIVEN')"
OPTIONAL = "try:\n import optional; SEEN = optional.NAME\nexcept ImportError:\n SEEN = None"
BASE = "import base; SEEN = base.describe()"
ONE_CPU = "[min(os.sched_getaffinity(0))]"
HOOK = """
import importlib.util
class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == '%s':
            return importlib.util.spec_from_file_location(name, f'{sys.path[0]}/vendor/{name}.py')
sys.meta_path.insert(0, Finder())
"""
WARN = "import warnings; SEEN = 1\ntry: warnings.warn('old', %s)\nexcept Warning: SEEN = 'raised'"
LOG = "import logging; SEEN = 1; logging.getLogger('lib').%s('loading')"

CASES = {
    "variable": Case(SET, GET, True),
    "variable removed": Case("del os.environ['GIVEN']", GIVEN, True),
    "variable extended": Case("os.environ['GIVEN'] += ':more'", GIVEN, True),
    "variable emptied": Case("os.environ['LIB_MODE'] = ''", "SEEN = 'LIB_MODE' in os.environ", True),
    "variable not UTF-8": Case("os.environb[b'LIB_MODE'] = b'\\xff'", f"{GET}; SEEN = ascii(SEEN)", True),
    "variables cleared": Case("os.environ.clear()", GIVEN, True),
    "variables mocked": Case(
        "mock.patch.dict(os.environ, LIB_MODE='1').start()", GET, True, "from unittest import mock"
    ),
    "variables replaced": Case("os.environ = {**os.environ, 'LIB_MODE': 'set'}", GET),
    "variable by getenv": Case(SET, "SEEN = os.getenv('LIB_MODE')", True),
    "variable as bytes": Case(SET, "SEEN = os.environb.get(b'LIB_MODE')", True),
    "variable in a copy": Case(SET, "SEEN = os.environ.copy().get('LIB_MODE')"),
    "variable by prefix": Case(SET, "SEEN = [it for it in os.environ.items() if it[0][:4] == 'LIB_']", True),
    "variable by suffix": Case(
        "os.environ['my_proxy'] = 'a'",
        "from urllib.request import getproxies; SEEN = getproxies().get('my')",
        True,
    ),
    "variable expanded": Case(SET, "SEEN = os.path.expandvars('$LIB_MODE')", True),
    "variable by libc": Case(SET, "import ctypes; SEEN = bool(ctypes.CDLL(None).getenv(b'LIB_MODE'))", True),
    "variable in a child": Case(SET, "SEEN = os.popen('echo $LIB_MODE').read()"),
    "variable with a default": Case(SET, "SEEN = os.environ.setdefault('LIB_MODE', 'default')", True),
    "home": Case("os.environ['HOME'] = '/elsewhere'", "SEEN = os.path.expanduser('~')", True),
    "time zone": Case(
        "os.environ['TZ'] = 'XYZ-5'; time.tzset()", "import time; SEEN = time.tzname", before="import time"
    ),
    "temporary folder": Case(
        "tempfile.tempdir = sys.path[0]",
        "import tempfile; SEEN = tempfile.gettempdir()",
        before="import tempfile",
    ),
    "path hides a library": Case("sys.path.insert(0, f'{sys.path[0]}/vendor')", BASE),
    "path has another version": Case(
        "sys.path.insert(0, f'{sys.path[0]}/../other/site-packages')", BASE, True
    ),
    "path replaced": Case("sys.path = [f'{sys.path[0]}/../other/site-packages', *sys.path]", BASE, True),
    "path offers an option": Case("sys.path.append(f'{sys.path[0]}/../other/site-packages')", OPTIONAL, True),
    "path by site": Case(
        "import site; site.addsitedir(f'{sys.path[0]}/../other/site-packages')", OPTIONAL, True
    ),
    "path offers an option, by spec": Case(
        "sys.path.append(f'{sys.path[0]}/vendor')",
        "import importlib.util as u; SEEN = bool(u.find_spec('optional'))",
    ),
    "path is read": Case("sys.path.append('/nowhere')", "SEEN = '/nowhere' in sys.path", True),
    "folder": Case("os.chdir(sys.path[0])", "SEEN = os.getcwd()", True),
    "affinity": Case(f"os.sched_setaffinity(0, {ONE_CPU})", "SEEN = len(os.sched_getaffinity(0))", True),
    "affinity by psutil": Case(
        f"psutil.Process().cpu_affinity({ONE_CPU})",
        "SEEN = sorted(os.sched_getaffinity(0))",
        True,
        "import psutil",
    ),
    "limit": Case(
        "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))",
        "import resource; SEEN = resource.getrlimit(resource.RLIMIT_NOFILE)[0]",
        before="import resource",
    ),
    "recursion limit": Case("sys.setrecursionlimit(5000)", "SEEN = sys.getrecursionlimit()"),
    "umask": Case("os.umask(0o27)", "os.umask(SEEN := os.umask(0))"),
    "arguments": Case("sys.argv += ['--fast']", "SEEN = '--fast' in sys.argv", True),
    "arguments replaced": Case("sys.argv = ['tool']", "SEEN = sys.argv[0]", True),
    "stub": Case(
        "sys.modules['base'] = type(sys)('base'); sys.modules['base'].describe = lambda: 'stub'", BASE
    ),
    "stub for an option": Case(
        "sys.modules['optional'] = type(sys)('optional'); sys.modules['optional'].NAME = 'stub'", OPTIONAL
    ),
    "stub for the library": Case(
        "sys.modules['lib'] = type(sys)('lib'); sys.modules['lib'].SEEN = 'stub'", "SEEN = 1"
    ),
    "blocked": Case("sys.modules['base'] = None", OPTIONAL.replace("optional", "base")),
    "another library is looked for": Case("import base", "SEEN = 'base' in sys.modules"),
    "hook for a dependency": Case(HOOK % "base", BASE),
    "hook for an option": Case(HOOK % "optional", OPTIONAL),
    "hook for the library": Case(HOOK % "lib", "SEEN = 1"),
    "__import__ wrapped": Case(
        "import builtins; plain = builtins.__import__\n"
        "def wrapper(name, *rest, **more):\n if name == 'base': raise ImportError\n"
        " return plain(name, *rest, **more)\n"
        "builtins.__import__ = wrapper",
        OPTIONAL.replace("optional", "base"),
    ),
    "builtin added": Case(
        "import builtins; builtins.FLAG = 1", "import builtins; SEEN = hasattr(builtins, 'FLAG')"
    ),
    "attribute of sys": Case("sys.frozen = True", "SEEN = hasattr(sys, 'frozen')"),
    "standard function patched": Case("os.cpu_count = lambda: 99", "SEEN = os.cpu_count()"),
    "standard submodule patched": Case(
        "futures.wait = None",
        "import concurrent.futures; SEEN = concurrent.futures.wait is None",
        before="from concurrent import futures",
    ),
    "standard name restored": Case(
        "collections.Mapping = dict",
        "import collections; SEEN = hasattr(collections, 'Mapping')",
        before="import collections",
    ),
    "library's function patched": Case("base.describe = lambda: 'patched'", BASE, before="import base"),
    "library's variable": Case("base.NAME = 'set'", BASE, before="import base"),
    "library's private variable": Case("base.set_mode('set')", BASE, before="import base"),
    "library's setter": Case("set_mode('set')", BASE, before="from base import set_mode"),
    "library's dict": Case("base.OPTIONS['a'] = 1", BASE, before="import base"),
    "library's object": Case("base.config.level = 1", BASE, before="import base"),
    "library's class": Case("base.Config.kind = 'set'", BASE, before="import base"),
    "library's method patched": Case(
        "base.Config.__repr__ = lambda _: 'patched'", BASE, before="import base"
    ),
    "library's name added": Case(
        "base.alias = int", "import base; SEEN = hasattr(base, 'alias')", before="import base"
    ),
    "warnings ignored": Case("import warnings; warnings.simplefilter('ignore')", WARN % "UserWarning"),
    "warnings shown": Case("import warnings; warnings.simplefilter('always')", WARN % "DeprecationWarning"),
    "warnings raised": Case("import warnings; warnings.simplefilter('error')", WARN % "UserWarning"),
    "warnings logged": Case(
        "import logging; logging.captureWarnings(True); logging.basicConfig()", WARN % "UserWarning"
    ),
    "logging lowered": Case("import logging; logging.basicConfig(level='INFO')", LOG % "info"),
    "logging formatted": Case("import logging; logging.basicConfig(format='> %(message)s')", LOG % "warning"),
    "logging disabled": Case("import logging; logging.disable()", LOG % "warning"),
    "logger lowered": Case(
        "logging.getLogger('lib').setLevel('INFO')",
        LOG % "info",
        before="import logging; logging.basicConfig()",
    ),
    "logging set up by both": Case(
        "import logging; logging.basicConfig(format='ours %(message)s')",
        "import logging; logging.basicConfig(format='theirs %(message)s'); logging.error('a'); SEEN = 1",
    ),
    "stdout redirected": Case("sys.stdout = sys.stderr", "print('banner'); SEEN = 1"),
    "stderr kept by a handler": Case(
        "sys.stderr = sys.stdout",
        "import logging; handler = logging.StreamHandler(); SEEN = handler.stream.fileno()",
    ),
    "descriptor redirected": Case("os.dup2(2, 1)", "SEEN = os.write(1, b'banner\\n')"),
    "seed": Case(
        "random.seed(1)",
        "import random; SEEN = random.random() == random.Random(1).random()",
        before="import random",
    ),
    "signal handler": Case(
        "signal.signal(signal.SIGUSR1, print)",
        "import signal; SEEN = signal.signal(signal.SIGUSR1, repr)",
        before="import signal",
    ),
    "exception hook": Case("sys.excepthook = print", "SEEN = sys.excepthook is print; sys.excepthook = repr"),
    "start method": Case(
        "multiprocessing.set_start_method('spawn')",
        "import multiprocessing as mp; SEEN = mp.get_start_method(True) or mp.set_start_method('fork')",
        before="import multiprocessing",
    ),
}
QUICK = ["variable", "path hides a library", "library's variable"]
# No rank can see that an import has depended on these, so they count only if the look ahead meets them.
UNCHECKED = [
    "recursion limit",
    "umask",
    "variable by libc",
    "path is read",
    "limit",
    "another library is looked for",
    "descriptor redirected",
]


def cases(without=()):
    for name in (name for name in CASES if name not in without):
        marks = [pytest.mark.slow] * (name not in QUICK) + [TWO_CORES] * name.startswith("affinity")
        yield pytest.param(CASES[name], id=name, marks=marks)


def prepare(project, case, *, first="", condition="True", seconds=0.0):
    project.env["GIVEN"] = "given"
    project.library("lib", case.library, seconds=seconds)
    base = """
        NAME, OPTIONS, _mode = 'installed', {}, None
        class Config:
            kind = None
            def __repr__(self): return f'{self.kind} {vars(self)}'
        config = Config()
        def set_mode(mode):
            global _mode
            _mode = mode
        def describe(): return f'{NAME} {OPTIONS} {_mode} {config}'
    """
    project.library("base", base)
    for folder in ("app/vendor", "other/site-packages"):
        for name in ("base", "optional"):
            project.library(name, f"NAME = '{folder}'; describe = lambda: NAME", folder=folder)
    if "'lib':" in case.change:
        project.library("lib", "SEEN = 'vendored'", folder="app/vendor")
    change = f"if {condition}:\n{indent(dedent(case.change), '    ')}"
    project.program(case.before, first, change, "import lib; print(repr(lib.SEEN))")


@pytest.mark.parametrize("case", list(cases()))
def test_a_change_at_the_start(project, case):
    prepare(project, case)
    [run] = project.compare(n=1, runs=1)
    assert "lib" in run.shared or not case.is_shared, run.start


@pytest.mark.parametrize("case", list(cases(without=UNCHECKED)))
def test_a_change_in_one_rank(project, case):
    prepare(project, case, condition="os.environ['RANK'] == '1'")
    project.compare(runs=1)


def test_a_change_in_one_rank_before_an_import_whose_message_ends_the_look_ahead(project):
    project.extension("talks.native", "")  # so a rank could not import it anew
    project.library("talks/__init__", "from . import native; MODE = os.environ.get('MODE'); print('hello')")
    project.program("""
        class Log:
            write = lambda _, text: open("log" + os.environ["RANK"], "a").write(text)
            flush = lambda _: None
        sys.stdout = Log()
        if os.environ["RANK"] == "1":
            os.environ["MODE"] = "other"
        import talks
        print(talks.MODE)
    """)
    assert project.compare(runs=1)[0].seen.files == {"log0": b"hello\nNone\n", "log1": b"hello\nother\n"}


@pytest.mark.parametrize("case", list(cases(without=UNCHECKED)))
def test_a_change_that_the_last_run_did_not_make(project, case):
    prepare(project, case, first=EFFECT, condition="sys.argv[1] == 'change'", seconds=HEAVY)
    project.run("keep", n=1)
    project.compare("change", n=1, runs=1)
