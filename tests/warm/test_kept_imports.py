"""What is imported once serves later tests, calls, restarts and commands, and never serves one wrongly."""

import json
import sys

import pytest
from support.warm_and_cold import EFFECT, HEAVY, project

__all__ = ["project"]

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "rankrun._testing.pytest.plugin"]
KEEP = ["--keep-warm", 120]
CHECK = "assert metrics.RANK == os.environ['RANK']"


@pytest.fixture
def metrics(project):
    """A library that reads its rank as it is imported, as torchmetrics does, on top of one that does not."""
    project.library("base", seconds=HEAVY)
    project.library("metrics", "import base\nRANK = os.environ.get('RANK')", seconds=HEAVY)


@pytest.fixture
def kept(project):
    yield project
    project.stop_kept()


def python(project, *words):
    """Returns how many processes have imported each stand-in for the ranks."""
    env = project.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    caller = project.cli.start(*words, command=[sys.executable], env=env, cwd=project.script.parent)
    caller.wait().ok()
    importers, _ = project.imports()
    return {name: len(pids - {caller.pid}) for name, pids in importers.items()}


CALLERS = {
    "pytest": f"""
        import metrics, pytest
        @pytest.mark.parametrize("_", range(4))
        @pytest.mark.ranks(2, backend=None)
        def test_it(_): {CHECK}
    """,
    "unittest": f"""
        import metrics, rankrun.testing, unittest
        class Case(unittest.TestCase):
            @rankrun.testing.ranks(2, backend=None)
            def test_a(self): {CHECK}
            @rankrun.testing.ranks(2, backend=None)
            def test_b(self): {CHECK}
            @rankrun.testing.ranks(2, backend=None)
            def test_c(self): {CHECK}
        unittest.main()
    """,
    "launcher": f"""
        import metrics, rankrun
        def work(_): {CHECK}
        with rankrun.Launcher(2, backend=None) as launcher:
            for number in range(4):
                launcher.run(work, number)
    """,
    "launcher, import inside": f"""
        import rankrun
        def work(_):
            import metrics
            {CHECK}
        with rankrun.Launcher(2, backend=None) as launcher:
            for number in range(4):
                launcher.run(work, number)
    """,
    "DistCall": f"""
        import metrics, unittest
        from rankrun.compat.monai import DistCall, DistTestCase
        class Case(DistTestCase):
            @DistCall(nnodes=1, nproc_per_node=2)
            def test_a(self): {CHECK}
            @DistCall(nnodes=1, nproc_per_node=2)
            def test_b(self): {CHECK}
            @DistCall(nnodes=1, nproc_per_node=2)
            def test_c(self): {CHECK}
        if __name__ == "__main__":
            unittest.main()
    """,
}


@pytest.mark.usefixtures("metrics")
@pytest.mark.parametrize(
    "caller",
    [
        "pytest",
        "launcher",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("unittest", "launcher, import inside")),
        pytest.param("DistCall", marks=[pytest.mark.slow, pytest.mark.torch]),
    ],
)
def test_a_library_that_reads_the_rank_is_imported_once_for_each_rank(project, caller):
    project.program(CALLERS[caller])
    words = [*PYTEST * (caller == "pytest"), "main.py"]
    assert python(project, *words)["metrics"] == 2
    assert python(project, *words) == {"metrics": 2, "base": 1}


@pytest.mark.usefixtures("metrics")
def test_so_it_is_across_restarts(project):
    project.program("import metrics", CHECK, "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] != '2')")
    run = project.run(options=["--max-restarts=2"])
    assert (run.seen.status, run.fresh) == (0, set())
    assert {name: len(pids) for name, pids in run.importers.items()} == {"metrics": 2, "base": 1}


@pytest.mark.usefixtures("metrics")
def test_so_it_is_across_commands_and_edits(kept):
    runs = []
    for number in range(3):
        kept.program("import metrics", CHECK, f"print({number})")
        runs.append(kept.run(options=KEEP))
    assert [run.printed for run in runs] == [[str(number)] * 2 for number in range(3)]
    assert runs[0].importers == runs[2].importers and len(runs[0].importers["metrics"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"])
def test_a_restart_does_not_see_the_last_attempts_variable(project, variable):
    project.library("lib", f"SEEN = os.environ['{variable}']")
    check = f"print(lib.SEEN == os.environ['{variable}'])"
    project.program("import lib", check, "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] != '2')")
    assert project.run(n=1, options=["--max-restarts=2"]).printed == ["True"] * 3


def test_a_restart_that_finds_a_checkpoint_may_import_otherwise(project):
    project.library("lib", "SEEN = os.environ.get('LIB_MODE')")
    project.program(
        "if os.path.exists('checkpoint'): os.environ['LIB_MODE'] = 'resumed'",
        "import lib; print(lib.SEEN)",
        "os.path.exists('checkpoint') or sys.exit(os.mkdir('checkpoint') or 1)",
    )
    run = project.run(n=1, options=["--max-restarts=1"])
    assert (run.printed, run.shared) == (["None", "resumed"], {"lib"})


@pytest.mark.slow
def test_tests_of_different_sizes_each_see_their_own(project):
    project.library("lib", "SEEN = os.environ.get('WORLD_SIZE'), os.environ.get('RANK')", seconds=HEAVY)
    project.program("""
        import lib, pytest
        @pytest.mark.parametrize("_", range(2))
        @pytest.mark.ranks(2, 1, 3, backend=None)
        def test_it(_): assert lib.SEEN == (os.environ['WORLD_SIZE'], os.environ['RANK'])
    """)
    assert [python(project, *PYTEST, "main.py") for _ in range(2)] == [{"lib": 6}] * 2


@pytest.mark.slow
def test_a_conftest_that_sets_a_variable_first_counts_also_after_an_edit(project):
    project.library("lib", "SEEN = os.environ.get('LIB_MODE')", seconds=HEAVY)
    project.program("""
        import lib, pytest
        @pytest.mark.parametrize("_", range(2))
        @pytest.mark.ranks(2, backend=None)
        def test_it(_): assert lib.SEEN == os.environ['LIB_MODE']
    """)
    for value, imports in [("'set'", 1), ("str(os.getpid())", 1), ("os.environ.get('RANK', '')", 2)]:
        project.write("app/conftest.py", f"import os; os.environ['LIB_MODE'] = {value}")
        assert python(project, *PYTEST, "main.py") == {"lib": imports}


@pytest.mark.parametrize(
    "first", ["pass", pytest.param(EFFECT, marks=pytest.mark.slow)], ids=["early", "late"]
)
def test_each_call_may_set_its_own_variable_before_the_import(project, first):
    project.library("lib", "SEEN = os.environ.get('LIB_MODE')", seconds=HEAVY)
    project.program(f"""
        import rankrun
        def work(mode):
            {first}
            if mode:
                os.environ["LIB_MODE"] = mode
            import lib
            assert lib.SEEN == mode
        with rankrun.Launcher(2, backend=None) as launcher:
            for mode in (None, None, "a", "b", None):
                launcher.run(work, mode)
    """)
    python(project, "main.py")


@pytest.mark.slow
def test_each_test_may_set_its_own_variable_before_the_import(project):
    project.library("lib", "SEEN = os.environ.get('LIB_MODE')", seconds=HEAVY)
    project.program("""
        import pytest
        @pytest.mark.parametrize("mode", [None, None, "a", "b", None])
        @pytest.mark.ranks(2, backend=None)
        def test_it(monkeypatch, mode):
            if mode:
                monkeypatch.setenv("LIB_MODE", mode)
            import lib
            assert lib.SEEN == mode
    """)
    python(project, *PYTEST, "main.py")


@pytest.mark.parametrize(
    "library",
    [
        "SEEN = os.getcwd()",
        pytest.param("SEEN = os.environ['PWD']", marks=pytest.mark.slow),
        pytest.param("SEEN = open('name').read()", marks=pytest.mark.slow),
        pytest.param("import name; SEEN = name.__file__", marks=pytest.mark.slow),
        pytest.param("SEEN = sys.argv[0], sys.path[0]", marks=pytest.mark.slow),
    ],
)
def test_nothing_is_kept_of_an_earlier_commands_folder(kept, library):
    kept.library("lib", library)
    for name in "ab":
        folder = kept.root / name
        kept.write(f"{name}/name", name)
        kept.write(f"{name}/name.py", "")
        kept.write(f"{name}/main.py", "import lib; print(lib.SEEN)")
        options = {"cwd": folder, "env": kept.env | {"PWD": str(folder)}}
        assert kept.cli.run(*KEEP, "main.py", **options) == kept.cli.python("main.py", **options).ok()


@pytest.mark.slow
@pytest.mark.torch
def test_torch_logs_to_each_commands_own_folder(kept):
    kept.program("import logging, torch", "logging.getLogger('torch.distributed').warning(sys.argv[1])")
    env = {"TORCH_LOGS_OUT": "torch.log", "TORCH_LOGS": "distributed"}
    for word in ("first", "second"):
        assert word.encode() in kept.run(word, n=1, options=KEEP, env=env).seen.files["torch.log"]


CHANGES = {
    "variable": lambda it: it.env.update(LIB_MODE="new"),
    "variable set by the program": lambda it: it.program(
        "os.environ['LIB_MODE'] = 'new'", "import lib; print(lib.SEEN)"
    ),
    "upgrade": lambda it: it.library("base", "NAME = 'new'"),
    "own module hides a library": lambda it: it.write("app/base.py", "NAME = 'new'"),
    "optional library installed": lambda it: it.library("optional"),
    "user's settings": lambda it: it.write("lib.cfg", "new"),
    "import dropped": lambda it: it.program("print('lib' in sys.modules, os.environ.get('LIB_SET'))"),
    "sitecustomize": lambda it: it.write(
        "site-packages/sitecustomize.py", "import os; os.environ['LIB_MODE'] = 'new'"
    ),
}


@pytest.mark.parametrize(
    "change",
    [pytest.param(it, marks=[pytest.mark.slow] * (it not in ("variable", "upgrade"))) for it in CHANGES],
)
def test_a_kept_import_is_used_only_while_it_is_right(kept, change):
    kept.library("base", "NAME = 'old'")
    kept.library(
        "lib",
        """
        import base
        try: import optional
        except ImportError: optional = None
        os.environ['LIB_SET'] = '1'
        SEEN = base.NAME, bool(optional), os.environ.get('LIB_MODE'), open('../lib.cfg').read()
        """,
    )
    kept.write("lib.cfg", "old")
    kept.program("import lib; print(lib.SEEN)")
    before = kept.run(n=1, options=KEEP)
    assert "lib" in before.shared
    CHANGES[change](kept)
    assert kept.run(n=1, options=KEEP).seen == kept.cold(n=1).seen != before.seen


@pytest.mark.slow
def test_the_report_and_one_line_tell_of_a_large_import_that_is_lost(project):
    project.library("fit")
    project.program("import fit", EFFECT, "os.environ['LIB_MODE'] = 'set'", "import big")
    project.library("big", "os.environ.get('LIB_MODE')", seconds=1.05)
    first, second = project.run(n=1), project.run(n=1)
    assert first.notes == [] and len(second.notes) == 1
    assert second.start["preloaded"] == ["fit"]
    for text in (second.notes[0], second.start["why"]):
        assert "big" in text and "LIB_MODE" in text and "main.py:" in text, text


def test_a_dry_run_neither_runs_the_program_nor_says_what_will_be_shared(project):
    project.library("some_library", "open('imported', 'w')")
    project.program("import some_library", EFFECT)
    options = {"env": project.env, "cwd": project.work}
    text = project.cli.run("--dry-run", project.script, **options).ok().stdout
    plan = json.loads(project.cli.run("--dry-run", "--json", project.script, **options).ok().stdout)
    assert "some_library" not in text + str(plan) and list(project.work.iterdir()) == []


@pytest.mark.parametrize("options", [KEEP, []], ids=["kept", "learned"])
def test_two_libraries_with_a_common_dependency_may_change_places(kept, options):
    kept.library("base")
    kept.library("reader", "import base; SEEN = os.environ.get('LIB_MODE')", seconds=HEAVY)
    kept.library("writer", "import base; os.environ['LIB_MODE'] = 'set'", seconds=HEAVY)
    first = "" if options else EFFECT
    kept.program(first, "import reader, writer")
    kept.run(options=options)
    kept.program(first, "import writer, reader; print(reader.SEEN)")
    kept.compare(runs=1, options=options)


def test_a_patch_that_was_put_away_is_not_taken_for_a_later_imports_doing(kept):
    kept.library("base", "VALUE = 'plain'")
    kept.library("patcher", "import base; base.VALUE = 'patched'")
    kept.library("user", "import base")
    for imports, value in [
        ("base, patcher", "patched"),
        ("user", "plain"),
        ("base, patcher, user", "patched"),
    ]:
        kept.program(f"import {imports}", "print(sys.modules['base'].VALUE)")
        assert kept.run(options=KEEP).printed == [value] * 2
