"""What goes into Launcher.run and comes out of it."""

import dataclasses
import enum
import functools
import importlib.util
import os
import sys
import threading
import types
from textwrap import dedent

import cloudpickle
import pytest

import rankrun
from rankrun._launcher.packing import pack
from rankrun._model.options import Options


@pytest.fixture
def run():
    return rankrun.Launcher(2, backend=None, timeout=60).run


@pytest.fixture
def module_from(tmp_path, monkeypatch):
    """Makes a module, which is on sys.path or else is loaded by its file's name."""

    def make(name, code, *, on_path):
        file = tmp_path / f"{name}.py"
        file.write_text(dedent(code))
        if on_path:
            monkeypatch.syspath_prepend(tmp_path)
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    return make


@pytest.fixture
def installed(cli, monkeypatch):
    """A library that tells which process imported it, and under what setting."""
    cli.write("import os\nPID, MODE = os.getpid(), os.environ.get('LIB_MODE')", "site-packages/installed.py")
    monkeypatch.syspath_prepend(cli.folder / "site-packages")
    yield
    sys.modules.pop("installed", None)


def test_closures_lambdas_and_other_callables(run):
    base = 10

    class Adder:
        def __call__(self, x):
            return base + x

        def rank(self):
            return int(os.environ["RANK"])

    def call_all(calls, fn):
        return [call() for call in calls], fn

    calls = [lambda: base, functools.partial(Adder(), 1), Adder().rank, dict]
    assert run(call_all, calls, fn="keyword") == [([10, 11, rank, {}], "keyword") for rank in (0, 1)]


def test_a_function_without_a_group_finds_no_torch(run):
    assert run(lambda: "torch" in sys.modules) == [False, False]


def test_classes_come_back_as_the_callers_own(run):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour

        def method(self):
            pass

    method = Point.method
    first, _ = run(lambda: Point(Colour.RED))
    assert type(first) is Point
    assert first.colour is Colour.RED
    assert Point.method is method


def test_a_function_and_a_class_made_in_a_rank_come_back(run):
    def make():
        class Made:
            rank = os.environ["RANK"]

        return lambda: Made.rank

    assert [function() for function in run(make)] == ["0", "1"]


def test_an_exception_with_its_own_arguments_is_rebuilt(run):
    class BadBatch(Exception):
        def __init__(self, index, reason):
            super().__init__(f"batch {index}: {reason}")
            self.index = index

    def fail():
        raise BadBatch(7, "empty")

    with pytest.raises(rankrun.JobFailed) as caught:
        run(fail)
    assert type(caught.value.__cause__) is BadBatch
    assert 'test_pickling.py", line' in str(caught.value)
    assert 'raise BadBatch(7, "empty")' in str(caught.value)
    assert (caught.value.__cause__.index, str(caught.value.__cause__)) == (7, "batch 7: empty")


@pytest.mark.parametrize("on_path", [True, False])
def test_a_module_travels_by_name_only_if_ranks_can_import_it(run, module_from, on_path):
    code = """
        import os
        IMPORTED_BY = os.getpid()
        class Answer(int): pass
        def imported_here(): return Answer(IMPORTED_BY == os.getpid())
    """
    module = module_from("travelling", code, on_path=on_path)
    results = run(module.imported_here) + run(lambda: module.imported_here())
    assert results == [on_path] * 4
    assert type(results[0]) is module.Answer
    assert cloudpickle.list_registry_pickle_by_value() == set()


def test_a_module_made_in_memory_travels(run, monkeypatch):
    module = types.ModuleType("in_memory")
    monkeypatch.setitem(sys.modules, "in_memory", module)
    exec("def answer(): return 42", vars(module))
    assert run(module.answer) == [42, 42]


@pytest.mark.parametrize("how", [["main.py"], ["-i"]], ids=["script", "repl"])
def test_definitions_from_main_need_no_guard(cli, how):
    code = dedent("""
        import pickle, rankrun
        class Config:
            size = 3

        def grow(config):
            config.size += rankrun.current().rank
            return pickle.loads(pickle.dumps(config))

        results = rankrun.Launcher(2, backend=None).run(grow, Config())
        print([(type(result) is Config, result.size) for result in results])
    """)
    cli.write(code, "main.py")
    done = cli.python(*how, input=code)
    assert done.stdout == "[(True, 3), (True, 4)]\n", done.stderr


def test_definitions_from_main_reach_a_ranks_spawned_worker(cli):
    script = cli.write("""
        import multiprocessing, rankrun

        class Sample:
            size = 3

        def work(sample, queue):
            queue.put(sample)

        def spawn():
            context = multiprocessing.get_context("spawn")
            queue = context.SimpleQueue()
            context.Process(target=work, args=(Sample(), queue)).start()
            return queue.get()

        print([type(sample) is Sample for sample in rankrun.Launcher(1, backend=None, timeout=60).run(spawn)])
    """)
    assert cli.python(script).ok().stdout == "[True]\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_definitions_from_main_reach_a_ranks_pool(cli, method):
    script = cli.write("""
        import concurrent.futures, multiprocessing, sys, rankrun

        FACTOR = 0

        def prepare(factor):
            global FACTOR
            FACTOR = factor

        def scale(number):
            return number * FACTOR

        def both(method):
            context = multiprocessing.get_context(method)
            with context.Pool(1, prepare, (2,)) as pool:
                first = pool.map(scale, [1, 2])
            with concurrent.futures.ProcessPoolExecutor(1, context, prepare, (3,)) as pool:
                return first + list(pool.map(scale, [1, 2]))

        print(rankrun.Launcher(1, backend=None, timeout=60).run(both, sys.argv[1]))
    """)
    assert cli.python(script, method).ok().stdout == "[[2, 4, 3, 6]]\n"


@pytest.mark.slow
@pytest.mark.torch
def test_large_tensors_travel_by_value():
    import torch

    def add_rank(tensor, model):
        tensor += torch.distributed.get_rank()
        return tensor, model(tensor[:2]), tensor.is_shared()

    tensor, model = torch.zeros(25_000_000).share_memory_(), torch.nn.Linear(2, 1)
    results = rankrun.Launcher(2, timeout=120).run(add_rank, tensor, model)
    assert not tensor.any()
    for rank, (returned, output, shared) in enumerate(results):
        assert returned.equal(tensor + rank)
        assert output.equal(model(returned[:2]))
        assert not shared


def test_what_cannot_be_pickled_is_named(run):
    lock = threading.Lock()

    def train(*args, **kwargs):
        pass

    for call, words in [
        (lambda: run(train, 1, [lock]), "argument 2 of train"),
        (lambda: run(train, guard=lock), "the argument 'guard' of train"),
        (lambda: run(lambda: lock), "the variable 'lock', which <lambda> uses,"),
        (lambda: run(functools.partial(train, lock)), "the function partial"),
    ]:
        with pytest.raises(TypeError, match=f"^{words} cannot be pickled .*lock.*inside the function"):
            call()
    assert cloudpickle.list_registry_pickle_by_value() == set()


def test_a_result_that_cannot_be_pickled_is_told_once(run):
    with pytest.raises(rankrun.JobFailed) as caught:
        run(threading.Lock)
    [cause] = caught.value.report.causes
    assert "result cannot be pickled" in cause.message
    assert "function.py" not in str(caught.value)


def test_what_cannot_be_unpickled_is_named(run):
    class Brittle:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(rankrun.JobFailed, match=r"an argument cannot be unpickled in a rank \(ValueError"):
        run(id, Brittle())
    with pytest.raises(TypeError, match=r"result of rank 0 cannot be unpickled here \(ValueError"):
        run(Brittle)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(("cold", "importers"), [(False, 1), (True, 2)])
def test_a_functions_imports_are_preloaded(cold, importers):
    def train():
        os.environ.setdefault("MASTER_ADDR", "localhost")
        import installed

        return installed.PID, os.environ["RANK"], os.environ.get("HOME"), "CI" in os.environ

    results = rankrun.Launcher(2, backend=None, timeout=60, cold=cold).run(train)
    assert len({pid for pid, *_ in results}) == importers


def test_torch_is_preloaded_for_a_group():
    def modules(backend, **options):
        return pack(print, (), {}, Options(**options), backend)[1].modules

    assert "torch" in modules("auto") and "torch._dynamo" not in modules("auto")
    assert "torch" not in modules("auto", framework="jax")
    assert "torch" not in modules(None) and "cloudpickle" in modules(None)


CHANGES = {
    "os.environ['LIB_MODE'] = 'a'": "a",
    "os.environ['LIB_MODE'] = str(1)": "1",
    "os.environ['_'.join(['LIB', 'MODE'])] = 'b'": "b",
    "del os.environ['LIB_MODE']; os.environ.setdefault('LIB_MODE', 'c')": "c",
    "os.environ.update(LIB_MODE='d')": "d",
    "os.putenv('LIB_MODE', 'e')": "given",
    "from os import environ as env; env['LIB_MODE'] = 'f'": "f",
    "[os.environ.pop(name) for name in ['LIB_MODE']]": None,
    "exec('import os; os.environ.update(LIB_MODE=chr(103))')": "g",
}


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("on_path", [True, False])
def test_a_functions_change_to_the_environment_reaches_its_imports(module_from, on_path):
    code = "import os\n" + "".join(
        f"def train{index}():\n {change}\n import installed\n return installed.MODE\n"
        for index, change in enumerate(CHANGES)
    )
    module = module_from("changing", code, on_path=on_path)
    with rankrun.Launcher(2, backend=None, timeout=60, env={"LIB_MODE": "given"}) as launcher:
        seen = {change: launcher.run(vars(module)[f"train{index}"]) for index, change in enumerate(CHANGES)}
    assert seen == {change: [mode, mode] for change, mode in CHANGES.items()}


@pytest.mark.usefixtures("installed")
def test_an_edited_module_is_read_again(module_from):
    code = "import installed\ndef train(): return installed.MODE"
    module = module_from("edited", code, on_path=True)
    with rankrun.Launcher(2, backend=None, timeout=60) as launcher:
        assert launcher.run(module.train) == [None, None]
        with open(module.__file__, "w") as file:
            file.write(f"import os\nos.environ['LIB_MODE'] = 'edited'\n{code}")
        assert launcher.run(module.train) == ["edited", "edited"]


@pytest.mark.torch
def test_an_earlier_calls_imports_do_not_spoil_a_later_call():
    def is_preloaded():
        found = "numpy" in sys.modules
        import numpy  # noqa: F401

        return found

    def hugepages(setting):
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = setting
        import numpy

        return numpy._core.multiarray._get_madvise_hugepage()

    with rankrun.Launcher(1, backend=None, timeout=60) as launcher:
        assert launcher.run(is_preloaded) == [True]
        assert [launcher.run(hugepages, setting) for setting in "01"] == [[False], [True]]
