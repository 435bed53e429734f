"""Any installed library is shared, an unfit one costs only its importers, and own modules are fresh."""

import pytest
from support.warm_and_cold import HEAVY, project

__all__ = ["project"]

THREAD = """
import queue, threading
jobs, answers = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: answers.put(jobs.get()), daemon=True).start()
def use():
    jobs.put('served')
    return answers.get(timeout=5)
"""
UNFIT = {
    "thread": THREAD,
    "open file": "file = open(__file__, 'rb', buffering=0)\ndef use(): return file.read(6)",
    "pipe": "ends = os.pipe()\ndef use(): os.write(ends[1], b'ab'); return os.read(ends[0], 1)",
    "child": "import subprocess\nchild = subprocess.Popen(['sleep', '60'])\n"
    "def use(): child.kill(); return os.wait()[0] == child.pid",
    "raises": "raise RuntimeError('no driver')",
    "exits": "sys.exit('no driver')",
    "own module": "import settings\ndef use(): return settings.PID == os.getpid()",
    "rank": "RANK = os.environ['RANK']\ndef use(): return RANK",
    "rank in a copy": "RANK = dict(os.environ)['LOCAL_RANK']\ndef use(): return RANK",
    "rank as bytes": "RANK = os.environb.get(b'RANK')\ndef use(): return RANK",
    "rank in native code": "import native\ndef use(): return native.SEEN",
    "thread in native code": "import native\ndef use(): return len(os.listdir('/proc/self/task'))",
    "temporary folder": "import tempfile\nkept = tempfile.TemporaryDirectory()\n"
    "def use(): return os.mkdir(f'{kept.name}/mine')",
}
NATIVE = {
    "rank in native code": 'seen = getenv("LOCAL_RANK");',
    "thread in native code": "pthread_t thread; pthread_create(&thread, 0, wait_for_ever, 0);",
}
QUICK = ["thread", "own module", "rank"]


@pytest.mark.parametrize(
    "kind", [pytest.param(it, marks=[pytest.mark.slow] * (it not in QUICK)) for it in UNFIT]
)
def test_an_unfit_module_costs_only_itself_and_its_importers(project, kind):
    for name in ("earlier", "inner", "inner_later", "later"):
        project.library(name, seconds=HEAVY * name.startswith("inner"))
    project.library("unfit", UNFIT[kind])
    project.library(
        "importer",
        """
        import inner
        try:
            from unfit import use
        except BaseException as error:
            use = error.__repr__
        import inner_later
        """,
    )
    if kind in NATIVE:
        project.extension("native", NATIVE[kind])
    project.write("app/settings.py", "import os; PID = os.getpid()")
    project.program("import earlier, importer, later", "print(importer.use())")
    for run in project.compare():
        assert run.shared >= {"earlier", "inner", "inner_later"}, run.start
        assert "later" in run.shared or kind == "child"  # no look ahead passes an effect
    assert {name: len(run.importers[name]) for name in ("earlier", "inner")} == {"earlier": 1, "inner": 1}


@pytest.mark.parametrize("ending", ["raise RuntimeError('broken')", "os._exit(3)"])
def test_an_import_that_ends_the_program_does_so_where_it_stands(project, ending):
    project.library("broken", f"print('loading')\n{ending}")
    project.program("print('before')", "import broken", "print('after')")
    [run] = project.compare(n=1, runs=1, status=3 if "exit" in ending else 1)
    assert run.printed == ["before", "loading"]


@pytest.mark.slow
def test_many_unfit_libraries_do_not_cost_the_fit_ones(project):
    names = [f"unfit{number}" for number in range(9)]
    for name in names:
        project.library(name, THREAD)
    project.library("fit")
    project.program(f"import fit, {', '.join(names)}")
    assert "fit" in project.run().shared


@pytest.mark.slow
def test_a_library_that_was_unfit_under_one_setting_is_shared_under_another(project):
    project.library("lib", f"if os.environ.get('LIB_THREAD'): exec({THREAD!r})")
    project.program("import lib")
    assert not project.run(env={"LIB_THREAD": "1"}).shared
    assert project.run().shared == {"lib"}


def install(project, folder, record):
    project.write(f"{folder}/thing-1.0.dist-info/METADATA", "Name: thing\nVersion: 1.0")
    project.write(f"{folder}/thing-1.0.dist-info/RECORD", "\n".join(f"{name},," for name in record))


@pytest.mark.parametrize("folder", ["my-packages", "site-packages-old", "checkout/src"])
def test_own_modules_are_imported_by_each_rank(project, folder):
    project.library("lib")
    project.library("thing/__init__", "import lib", folder=folder)
    if folder == "checkout/src":  # as `pip install -e` leaves it
        install(project, "site-packages", ["thing.pth"])
        project.write("site-packages/thing.pth", str(project.root / folder))
        project.program(f"import site; site.addsitedir('{project.root}/site-packages')", "import thing")
    else:
        project.env["PYTHONPATH"] += f":{project.root / folder}"
        project.program("import thing")
    run = project.run()
    assert (run.shared, run.fresh, run.start["preloaded"]) == ({"lib"}, {"thing"}, ["lib"])


def test_an_editable_part_of_an_installed_namespace_package_is_fresh(project):
    project.library("company/tools")
    project.library("company/model", folder="checkout")
    project.env["PYTHONPATH"] += f":{project.root}/checkout"
    project.program("import company.tools, company.model")
    run = project.run()
    assert (run.shared, run.fresh) == ({"company.tools"}, {"company.model"})


def test_a_folder_that_pip_has_installed_into_is_shared(project):
    project.library("thing/__init__", folder="deps")
    project.library("single", folder="deps")
    project.library("stray", folder="deps")
    install(project, "deps", ["thing/__init__.py", "single.py"])
    project.program(f"sys.path.append('{project.root}/deps')", "import thing, single, stray")
    run = project.run()
    assert (run.shared, run.fresh) == ({"thing", "single"}, {"stray"})


# What a library does as it is imported, and how a program would see it.
EFFECTS = {
    "output": ("print('out'); print('err', file=sys.stderr)", "0"),
    "bytes": ("sys.stdout.buffer.write(b'out\\n')", "0"),
    "variable": ("os.environ['LIB_SET'] = '1'", "os.environ.get('LIB_SET')"),
    "path": ("sys.path.insert(0, '/vendored')", "sys.path[0] == '/vendored'"),
    "folder": ("os.chdir('/')", "os.getcwd()"),
    "arguments": ("sys.argv.append('--added')", "sys.argv[1:]"),
    "patch": ("import string; string.capwords = repr", "__import__('string').capwords('a')"),
    "builtin": ("import builtins; builtins.added = 1", "hasattr(__builtins__, 'added')"),
    "registry": ("import base; base.REGISTRY['lib'] = 1", "base.REGISTRY"),
    "standard registry": (
        "import copyreg; copyreg.pickle(range, repr)",
        "range in __import__('copyreg').dispatch_table",
    ),
    "exit handler": ("import atexit; atexit.register(print, 'bye')", "0"),
    "finalizer": ("import weakref; weakref.finalize(os, print, 'bye')", "0"),
    "signal handler": ("import signal; signal.signal(10, print)", "__import__('signal').getsignal(10)"),
    "exception hook": ("sys.excepthook = print", "sys.excepthook is print"),
    "warning filter": (
        "import warnings; warnings.simplefilter('error')",
        "__import__('warnings').filters[0]",
    ),
    "log handler": ("import logging; logging.basicConfig(level=10)", "__import__('logging').info('said')"),
    "named logger": (
        "import logging; logging.getLogger('app').addHandler(logging.StreamHandler(sys.stdout))",
        "__import__('logging').getLogger('app').warning('said')",
    ),
    "seed": ("import random; random.seed(1)", "(r := __import__('random')).random() == r.Random(1).random()"),
    "recursion limit": ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    "umask": ("os.umask(0o77)", "os.umask(0o22)"),
    "socket time-out": (
        "import socket; socket.setdefaulttimeout(7)",
        "__import__('socket').getdefaulttimeout()",
    ),
    "start method": (
        "import multiprocessing; multiprocessing.set_start_method('spawn', True)",
        "__import__('multiprocessing').get_start_method(True)",
    ),
    "import hook": (
        "class Finder:\n def find_spec(*_): pass\nsys.meta_path.append(Finder)",
        "len(sys.meta_path)",
    ),
    "alias": ("sys.modules['old_name'] = sys.modules[__name__]", "'old_name' in sys.modules"),
    "stream wrapped": ("sys.stdout = sys.stderr", "0"),
}
QUICK_EFFECTS = ["output", "registry"]
each_effect = pytest.mark.parametrize(
    ("effect", "probe"),
    [
        pytest.param(*EFFECTS[it], id=it, marks=[pytest.mark.slow] * (it not in QUICK_EFFECTS))
        for it in EFFECTS
    ],
)


@each_effect
def test_what_an_import_does_happens_at_that_import_and_only_if_it_is_made(project, effect, probe):
    project.library("base", "REGISTRY = {}")
    project.library("lib", effect, seconds=HEAVY)
    look = f"print('probe', {probe})"
    project.program(
        "import base", look, "if sys.argv[1] != 'early': os.system('true')",
        "if sys.argv[1] != 'never': import lib", look,
    )  # fmt: skip
    project.compare("early", n=1, runs=1)
    project.run("late", n=1)
    project.compare("never", n=1, runs=1)


@pytest.mark.parametrize("place", ["sitecustomize.py", "user.pth"])
def test_start_up_code_sees_each_ranks_variables(project, place):
    line = "import os; os.environ['DEVICE'] = os.environ.get('LOCAL_RANK', 'none')"
    project.write(f"site-packages/{place}", line)
    if place.endswith(".pth"):
        project.write(
            "site-packages/sitecustomize.py", "import os, site; site.addsitedir(os.path.dirname(__file__))"
        )
    project.library("lib", "SEEN = os.environ['DEVICE']")
    project.program("import lib; print(lib.SEEN)")
    [run] = project.compare(runs=1)
    assert run.printed == ["0", "1"] and "LOCAL_RANK" in run.start["why"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "is_shared"),
    [
        ("os.environ['DEVICE'] = 'same'", True),
        ("os.environ.setdefault('DEVICE', 'same')", True),
        ("import lib", False),
        ("os.environ['DEVICE'] = dict(os.environ).get('RANK', '')", False),
        ("os.environ['DEVICE'] = str([v for k, v in os.environ.items() if k == 'RANK'])", False),
        ("import random; random.seed(3); os.environ['DEVICE'] = 'seeded'", False),
    ],
)
def test_what_sitecustomize_changes_reaches_the_import(project, code, is_shared):
    project.write("site-packages/sitecustomize.py", f"import os\n{code}")
    project.library("lib", "SEEN = os.environ.get('DEVICE')")
    project.program("import lib, random; print(lib.SEEN, random.random() == random.Random(3).random())")
    [run] = project.compare(runs=1)
    assert run.shared == {"lib"} or not is_shared


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", ["os.getpid()", "os.urandom(8).hex()", "time.time_ns()", "tempfile.mkdtemp(dir='.')"]
)
def test_a_value_that_is_new_each_time_is_the_ranks_own(project, value):
    project.library("fit")
    project.library("lib", "SEEN = os.environ['LIB_MODE']")
    program = f"import fit, tempfile, time\nos.environ['LIB_MODE'] = mine = str({value})\nimport lib"
    project.program(program, "print(lib.SEEN == mine)")
    for _ in range(2):
        run = project.run()
        assert (run.seen.status, run.printed, run.shared) == (0, ["True", "True"], {"fit"}), run


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        "os.getsid(0) == os.getpid()",
        "os.getpid() % 2",
        "int(os.environb[b'RANK'])",
        "[v for k, v in os.environ.items() if k == 'RANK'] == ['1']",
        "__import__('rankrun').current().rank",
    ],
    ids=["session", "chance", "bytes", "search", "current"],
)
def test_a_rank_that_takes_another_turn_than_the_look_ahead_still_runs(project, condition):
    project.library("lib", "SEEN = os.environ.get('LIB_MODE')")
    project.program(
        f"if {condition}: os.environ['LIB_MODE'] = 'set'",
        "import lib; print(lib.SEEN == os.environ.get('LIB_MODE'))",
    )
    run = project.run(n=4)
    assert (run.seen.status, run.printed) == (0, ["True"] * 4), run
