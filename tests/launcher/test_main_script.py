"""Functions of a real __main__ file, whose top level ranks run only for a call from behind its guard."""

import pytest

TOP = """
import os, threading, rankrun
with open("ran", "a") as file:
    file.write("top\\n")
def work():
    return 1
def launch():
    assert rankrun.Launcher(2, backend=None, timeout=60).run(work) == [1, 1]
"""

RUNS = {
    "launch()": 1,
    "launch()\nif __name__ == '__main__':\n launch()": 1,
    "if __name__ == '__main__':\n pass\nlaunch()": 1,
    "if __name__ == '__main__':\n pass\nelse:\n pass\nif os.name:\n launch()": 1,
    "if __name__ in ('__main__', '__mp_main__'):\n launch()": 1,
    "if __name__ == '__main__' or os.name:\n launch()": 1,
    "rankrun.Launcher(1).run_script('empty.py')\nif __name__ == '__main__':\n launch()": 1,
    "if __name__ == '__main__':\n open(__file__, 'a').write('edited = 1')\n launch()": 1,
    "if __name__ == '__main__':\n rankrun.Launcher(2, backend=None).run(os.getpid)": 1,
    "if __name__ == '__main__': launch()": 3,
    "if '__main__' == __name__ and os.name:\n launch()": 3,
    "if __name__ != '__main__':\n pass\nelse:\n launch()": 3,
    "try:\n if __name__ == '__main__':\n  launch()\nfinally:\n pass": 3,
    "if __name__ == '__main__':\n launch()\nopen('ran', 'a').write('top\\n')": 4,
    "main = __name__ == '__main__'\nif main: os.mkdir('once')\nif __name__ == '__main__':\n launch()": 3,
    "if __name__ == '__main__':\n (it := threading.Thread(target=launch)).start()\n it.join()": 3,
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", RUNS)
def test_how_often_the_top_level_runs(cli, ending):
    cli.write("", "empty.py")
    assert cli.python(cli.write(f"{TOP}{ending}\n")).ok().stderr == ""
    assert (cli.folder / "ran").read_text().count("top") == RUNS[ending]


SCRIPT = """
import contextlib, dataclasses, enum, functools, logging, pickle, random, sys, threading
import rankrun, registry

logging.basicConfig(level="INFO", stream=sys.stdout, format="%(name)s: %(message)s")
log = logging.getLogger(__name__)
LOCK, SEED, MISSING, TIMES = threading.Lock(), random.random(), object(), {}
RATE, WORD, ARGUMENTS = 0.1, "stale", sys.argv[1:]

@registry.register
@dataclasses.dataclass
class Config:
    size: int = 1
    depth = 1
    layers: list = dataclasses.field(default_factory=list)

class Colour(enum.Enum):
    RED = 1

class BadBatch(Exception):
    guard = threading.Lock()

@contextlib.contextmanager
def timed(times):
    yield
    times["steps"] = times.get("steps", 0) + 1

@timed(TIMES)
def step():
    return RATE

def doubled(function):
    return functools.wraps(function)(lambda: 2 * function())

@doubled
def two():
    return 1

@functools.cache
def cached():
    return WORD

def by_name():
    return "found"

def default(value=MISSING):
    return value is MISSING

def plain(config):
    log.info("loss 1.0")
    assert two() == 2 and dataclasses.fields(Config)[1].default is dataclasses.MISSING
    assert registry.CLASSES == [type(config)] and default() and b"__main__" in pickle.dumps(config)
    return config, Colour.RED, Config.depth, RATE, SEED, late, globals()["by_name"](), cached(), sys.argv[1:]

def awkward():
    with LOCK:
        return step(), TIMES, default(), late

def fail():
    raise BadBatch("empty")

if __name__ == "__main__":
    RATE, WORD, late, Config.depth, TIMES["steps"] = 0.5, "cached", "late", 2, 4

    class Late:
        def __call__(self):
            return self, awkward()

    with rankrun.Launcher(2, backend=None, timeout=60, cold="cold" in ARGUMENTS) as launcher:
        wanted = Config(3), Colour.RED, 2, 0.5, SEED, "late", "found", "cached", ARGUMENTS
        assert launcher.run(plain, Config(3)) == [wanted] * 2
        assert launcher.run(step) == [0.5] * 2
        assert launcher.run(cached) == ["cached"] * 2
        for instance, values in launcher.run(Late()):
            assert (type(instance), values) == (Late, (0.5, {"steps": 5}, True, "late")), values
        try:
            launcher.run(fail)
        except rankrun.JobFailed as failure:
            print(type(failure.__cause__) is BadBatch, 'raise BadBatch("empty")' in str(failure))
        late_lock = threading.Lock()
        for call in [(id, LOCK), (lambda: late_lock,)]:
            try:
                launcher.run(*call)
            except TypeError as error:
                print(str(error).partition(" cannot")[0])
"""


@pytest.mark.parametrize("how", [["script.py", "warm"], ["-m", "script", "cold"]], ids=["file", "module"])
def test_a_rank_has_the_top_level_with_the_callers_values_over_it(cli, how):
    cli.write("CLASSES = []\ndef register(cls):\n CLASSES.append(cls)\n return cls", "registry.py")
    cli.write(SCRIPT)
    assert cli.python(*how).ok().stdout.splitlines() == [
        *["__main__: loss 1.0"] * 2,
        "True True",
        "argument 1 of id",
        "the variable 'late_lock', which <lambda> uses,",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("uses", ["FACTOR", "FACTOR * bool(LOCK)"])
def test_the_pools_of_a_rank_work_with_every_start_method(cli, uses):
    script = cli.write(f"""
        import concurrent.futures, multiprocessing, threading, rankrun

        FACTOR, LOCK = 0, threading.Lock()

        def prepare(factor):
            global FACTOR
            FACTOR = factor

        def scale(number):
            return number * {uses}

        def both(method):
            context = multiprocessing.get_context(method)
            with context.Pool(1, prepare, (2,)) as pool:
                first = pool.map(scale, [1, 2])
            with concurrent.futures.ProcessPoolExecutor(1, context, prepare, (3,)) as pool:
                second = list(pool.map(scale, [1, 2]))
            process = context.Process(target=scale, args=(1,))
            process.start(), process.join()
            return first + second, process.exitcode

        if __name__ == "__main__":
            launcher = rankrun.Launcher(1, backend=None, timeout=100)
            print(launcher.run(lambda: [both(method) for method in (None, "spawn", "forkserver")]))
    """)
    assert cli.python(script).ok().stdout == f"{[[([2, 4, 3, 6], 0)] * 3]}\n"


def test_a_top_level_that_fails_in_a_rank_says_what_to_move(cli):
    script = cli.write("""
        import os, rankrun
        os.mkdir("out")
        if __name__ == "__main__":
            rankrun.Launcher(2, backend=None, timeout=60).run(lambda: 1)
    """)
    done = cli.python(script)
    assert done.returncode == 1
    assert "the top level of script.py failed when a rank ran it (FileExistsError" in done.stderr
    assert 'os.mkdir("out")' in done.stderr and "below its __main__ guard" in done.stderr


def test_the_libraries_of_the_top_level_are_shared(cli):
    cli.write("import os\nPID = os.getpid()", "site-packages/installed.py")
    script = cli.write("""
        import rankrun, installed
        def importer(ballast):
            return globals()["installed"].PID
        if __name__ == "__main__":
            for size in (1, 1 << 20):
                print(len(set(rankrun.Launcher(2, backend=None, timeout=60).run(importer, bytes(size)))))
    """)
    assert cli.python(script, env={"PYTHONPATH": "site-packages"}).ok().lines == ["1", "1"]


def test_ranks_of_a_function_share_the_callers_key_and_those_of_a_script_do_not(cli):
    cli.write("import multiprocessing as mp; print('key', mp.current_process().authkey.hex())", "key.py")
    script = cli.write("""
        import multiprocessing, rankrun
        with multiprocessing.get_context("fork").Manager() as manager:
            shared = manager.list()
            for cold in (False, True):
                launcher = rankrun.Launcher(2, backend=None, timeout=60, cold=cold, log_dir="logs")
                launcher.run(lambda: shared.append(rankrun.current().rank))
            print(sorted(shared))
        key = multiprocessing.current_process().authkey.hex()
        assert key not in open("logs/report.json").read()
        print("key", key)
        rankrun.Launcher(2).run_script("key.py")
    """)
    shared, *keys = cli.python(script).ok().lines
    assert (shared, len(set(keys))) == ("[0, 0, 1, 1]", 3)


def test_ranks_of_a_test_share_the_key(cli):
    test = """
        import multiprocessing, os, pytest
        os.environ.setdefault("KEY", multiprocessing.current_process().authkey.hex())

        @pytest.mark.ranks(2)
        def test_key():
            assert multiprocessing.current_process().authkey.hex() == os.environ["KEY"]
    """
    assert "1 passed" in cli.python("-m", "pytest", cli.write(test, "test_key.py")).ok().stdout


def test_a_modules_package_is_imported_first(cli):
    cli.write("print('package')", "package/__init__.py")
    main = "import rankrun\nif __name__ == '__main__':\n rankrun.Launcher(1, backend=None).run(lambda: 1)"
    cli.write(main, "package/module.py")
    assert cli.python("-m", "package.module").ok().lines == ["package"] * 2
