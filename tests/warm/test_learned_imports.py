"""An import that comes after the program's first effect is learned, and a wrong guess changes nothing."""

import textwrap

import pytest
from support.warm_and_cold import EFFECT, HEAVY, project

__all__ = ["project"]

READER = "SEEN = os.environ.get('LIB_MODE'); print('loading')"
USE = "import lib; print(lib.SEEN)"


def test_a_late_import_is_shared_from_the_second_run(project):
    project.library("lib", READER, seconds=HEAVY)
    project.program("os.environ['LIB_MODE'] = 'early'", EFFECT, USE)
    first, second = project.compare()
    assert (first.shared, first.start["preloaded"]) == (set(), [])
    assert (second.shared, second.start) == ({"lib"}, {"preloaded": ["lib"], "why": ""})
    assert "main.py:4" in first.start["why"] and "in this run only" in first.start["why"]


@pytest.mark.slow
def test_it_stays_shared(project):
    project.library("lib", seconds=HEAVY)
    project.program(EFFECT, "import lib")
    assert [bool(project.run().shared) for _ in range(7)] == [False] + [True] * 6


@pytest.mark.parametrize(
    "by", ["argument", *(pytest.param(it, marks=pytest.mark.slow) for it in ("file", "variable", "edit"))]
)
def test_a_wrong_guess_is_undone_and_remembered(project, by):
    project.library("base", seconds=HEAVY)
    project.library("lib", READER, seconds=HEAVY)
    condition = "sys.argv[1:] or os.path.exists('../flag') or 'FLAG' in os.environ"
    rest = "os.environ['LIB_MODE'] = 'set'", f"import base\n{USE}"
    project.program(EFFECT, f"if {condition}: {rest[0]}", rest[1])
    project.run()
    if by == "file":
        project.write("flag", "")
    elif by == "edit":
        project.program(EFFECT, *rest)
    wrong, later = project.compare(
        *["flag"] * (by == "argument"), env={"FLAG": "1" if by == "variable" else None}
    )
    assert wrong.seen.files == {"effects": b"xx"} and wrong.printed == ["loading", "set"] * 2
    assert wrong.shared == later.shared == {"base"}
    assert "LIB_MODE" in wrong.start["why"] and "LIB_MODE" in later.start["why"]


@pytest.mark.slow
def test_the_import_is_shared_again_once_the_line_is_gone(project):
    project.library("lib", READER, seconds=HEAVY)
    project.program(EFFECT, "os.environ['LIB_MODE'] = 'set'", USE)
    assert [run.shared for run in project.compare(runs=3)] == [set()] * 3
    project.program(EFFECT, USE)
    assert project.compare(runs=2)[-1].shared == {"lib"}


@pytest.mark.slow
@pytest.mark.parametrize("has_package", [False, True], ids=["new package", "part of a loaded one"])
def test_native_code_is_not_loaded_on_a_guess_that_could_not_be_undone(project, has_package):
    project.library("big/__init__")
    project.library("big/lib", "from big.native import SEEN", seconds=HEAVY)
    project.extension("big.native", 'seen = getenv("LIB_MODE");')
    change = "if sys.argv[1:]: os.environ['LIB_MODE'] = 'set'"
    project.program("import big" * has_package, EFFECT, change, "from big import lib; print(lib.SEEN)")
    project.run()
    project.compare("change")


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["change"]], ids=["a right guess", "a wrong one"])
def test_a_guess_is_not_reached_through_a_native_packages_private_registry(project, args):
    """As torch.compile finds its backends."""
    registry = """
        import big.native
        _KNOWN, _FUNCTIONS = set(), {}
        def find(name):
            if name not in _KNOWN:
                import big.lib
            return _FUNCTIONS[name]
    """
    project.library("big/__init__", textwrap.dedent(registry))
    project.extension("big.native", "")
    register = "import big; big._KNOWN.add('mode'); big._FUNCTIONS['mode'] = lambda: SEEN"
    project.library("big/lib", f"{READER}\n{register}", seconds=HEAVY)
    change = "if sys.argv[1:]: os.environ['LIB_MODE'] = 'set'"
    project.program("import big", EFFECT, change, "print(big.find('mode')())")
    project.run()
    second = project.run(*args)
    assert second.printed == ["loading", "set" if args else "None"] * 2, second


@pytest.mark.slow
def test_a_librarys_fork_handlers_hear_only_of_real_forks(project):
    """filelock refuses all later forks if its child's handler runs in the process that prepared the fork."""
    handlers = "before=lambda: PIDS.append(os.getpid()), after_in_child=lambda: PIDS.append(os.getpid())"
    project.library("lib", f"PIDS = []; os.register_at_fork({handlers})", seconds=HEAVY)
    project.program(EFFECT, "import lib; print(lib.PIDS.count(os.getpid()))")
    assert [project.run(n=1).printed for _ in range(2)] == [["0"], ["1"]]


@pytest.mark.slow
def test_a_learned_library_that_changes_on_the_disk_during_the_run_is_read_afresh(project):
    project.library("lib", "SEEN = 'old'", seconds=HEAVY)
    upgrade = "if sys.argv[1:]: open('../site-packages/lib.py', 'w').write('SEEN = 2')"  # as pip would
    project.program(EFFECT, upgrade, USE)
    project.run(n=1)
    assert project.run("upgrade", n=1).printed == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "read",
    [
        "open('lib.cfg').read() if os.path.exists('lib.cfg') else None",
        "__import__('pathlib').Path('lib.cfg').exists()",
        "os.path.isdir('lib.d')",
        "sorted(os.listdir())",
    ],
)
def test_a_file_that_the_program_writes_first_is_seen_by_a_learned_import(project, read):
    project.library("lib", f"SEEN = {read}", seconds=HEAVY)
    project.program("os.mkdir('lib.d')", "with open('lib.cfg', 'w') as file: file.write('a')", USE)
    project.compare(n=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "import importlib; print(importlib.import_module('lib').SEEN)",
        "import pickle; print(pickle.loads(b'clib\\nSEEN\\n.'))",
        "import importlib, lib; print(importlib.reload(lib).SEEN)",
        "import lib; del sys.modules['lib']; os.environ['LIB_MODE'] = 'set'; import lib; print(lib.SEEN)",
        "from importlib import util; print(util.find_spec('lib').origin, 'lib' in sys.modules); import lib",
        "import threading; threads = [threading.Thread(target=__import__, args=['lib']) for _ in range(4)]\n"
        "[it.start() for it in threads]; [it.join() for it in threads]",
        "if os.fork(): os.wait()\nimport lib; print(lib.SEEN)",
        "import contextlib, io\n"
        "with contextlib.redirect_stdout(io.StringIO()) as out: import lib\nprint([out.getvalue()])",
    ],
    ids=["by name", "by pickle", "reload", "twice", "spec", "threads", "fork", "silenced"],
)
def test_any_way_to_ask_for_a_learned_import_works(project, use):
    project.library("lib", READER, seconds=HEAVY)
    project.program(EFFECT, use)
    assert project.compare(n=1)[-1].start["preloaded"] == ["lib"] or "del " in use


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os._exit(9)", "os.kill(os.getpid(), 11)", "raise SystemError"])
def test_a_learned_import_that_is_broken_now_does_not_harm_a_program_that_has_dropped_it(project, fault):
    project.library("fit")
    project.library("lib", seconds=HEAVY)
    project.program("import fit", EFFECT, "import lib")
    project.run()
    project.library("lib", fault)
    project.program("import fit", EFFECT)
    project.compare(runs=1)


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", "null", "[1, 2]", '["lib", "late", "x", [1, 2, 3, 4]]', "{}"])
def test_a_damaged_record_costs_only_time(project, content):
    project.library("lib", READER, seconds=HEAVY)
    project.program(EFFECT, USE)
    first = project.run()
    [record] = (project.root / "state").rglob("lib")
    record.write_text(content)
    assert project.run().seen == first.seen
    assert project.run().shared == {"lib"}


def test_no_value_reaches_the_state_folder_or_the_report(project):
    project.library("fit", seconds=HEAVY)
    project.library("lib", "SEEN = os.environ.get('TOKEN'), os.environ['GIVEN'], sys.argv[1:]", seconds=HEAVY)
    project.library(
        "unfit", "os.environ['COPY'] = os.environ['GIVEN']; import fit; raise KeyError(os.environ['GIVEN'])"
    )
    project.program(
        "os.environ['EARLY'] = 'hush-' + 'early'",
        "try: import unfit\nexcept KeyError: pass",
        EFFECT,
        "os.environ['TOKEN'] = 'hush-' + 'late'; sys.argv.append('hush-' + 'word')",
        "import lib",
    )
    for _ in range(3):
        assert project.run(env={"GIVEN": "hush-given"}).seen.status == 0
        files = [file for folder in ("state", "logs") for file in (project.root / folder).rglob("*")]
        assert any(file.name == "lib" for file in files)
        assert [file for file in files if file.is_file() and b"hush-" in file.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.torch
def test_torchs_compiler_is_learned_and_sees_a_variable_that_is_new(project):
    project.program(
        "import torch",
        EFFECT,
        "if sys.argv[1:]: os.environ['TORCHDYNAMO_VERBOSE'] = '1'",
        "torch.optim.SGD([torch.ones(1)])",
        "print(torch._dynamo.config.verbose, torch.compile(torch.neg, backend='eager')(torch.ones(1)))",
    )
    runs = [project.run(*args, n=1) for args in ([], [], ["verbose"])]
    assert [run.printed for run in runs] == [[f"{it} tensor([-1.])"] for it in (False, False, True)], runs
    assert ["torch._dynamo" in run.start["preloaded"] for run in runs] == [False, True, False]
    assert all(run.seen.files == {"effects": b"x"} for run in runs)
    assert "TORCHDYNAMO_VERBOSE" in runs[2].start["why"]


@pytest.mark.parametrize(
    "between",
    [
        "",
        "os.environ['LIB_MODE'] = 'set'",
        "os.environ['LIB_MODE'] = str(kit.RANK)",
        "kit.MODE = 'patched'",
        "import patcher",
        "sys.exit(print(sorted(name for name in sys.modules if 'kit' in name)))",
    ],
    ids=["nothing", "variable", "by rank", "patch", "library", "never"],
)
def test_what_followed_a_ranks_library_last_time_is_right_whatever_comes_between_now(project, between):
    project.library("base")
    project.library("kit/__init__", "import base; RANK, MODE = os.environ['RANK'], 'plain'")
    project.library("kit/more", "import kit; SEEN = kit.RANK, kit.MODE, os.environ.get('LIB_MODE')")
    project.library("patcher", "import kit; kit.MODE = 'by a library'")
    use = "import kit.more; print(kit.more.SEEN)"
    project.program("import kit", "", use)
    project.run()
    [lesson] = project.root.glob("state/rankrun/imports/*/kit.more")
    assert '"next"' in lesson.read_text()
    project.program("import kit", between, use)
    for run in project.compare():
        assert run.fresh == ({"kit.more"} if "patched" in between else set())


LAZY = "def __getattr__(name): return __import__('importlib').import_module(f'kit.{name}')"
# It stands for pyarrow's table of types, which no rank can empty.
ONCE = (
    "import threading; assert not hasattr(threading.Thread.__dict__['run'], 'x'); threading.Thread.run.x = 1"
)


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("uses", ["from data import Table", "from data import SIZE"])
def test_a_lazy_part_is_no_guess_if_it_brings_a_library_that_cannot_be_imported_twice(
    project, is_native, uses
):
    """TRL's script imports `datasets` after its first effect, and then a trainer that needs it."""
    project.extension("data.native", 'seen = getenv("LIB_MODE");')
    native = "from . import native" * is_native
    project.library("data/__init__", f"{ONCE}\n{native}\nSIZE = 1\nclass Table: pass", seconds=HEAVY)
    project.library("kit/__init__", LAZY)
    project.library("kit/trainer", uses, seconds=HEAVY)
    project.program("import kit", EFFECT, "import data", "print(kit.trainer.__name__)")
    *_, last = project.compare(runs=3)
    assert (last.shared, last.fresh) == ({"kit"}, {"data", "kit.trainer"})


def test_a_guess_does_not_take_over_a_small_part_that_the_program_needs_under_other_settings(project):
    """ignite's example loads transformers' tokenizers, sets a variable for them, and later loads a model."""
    project.extension("kit.native", 'seen = getenv("LIB_MODE");')
    project.library("kit/__init__", LAZY)
    project.library("kit/small", "from kit.native import SEEN")
    project.library("kit/model", "import kit.small", seconds=HEAVY)
    change = "os.environ['LIB_MODE'] = 'set'"
    project.program("import kit; print(repr(kit.small.SEEN))", change, EFFECT, "kit.model")
    *_, last = project.compare(runs=3)
    assert not last.fresh
