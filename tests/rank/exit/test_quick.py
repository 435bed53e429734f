"""A forked rank leaves the template's libraries whole, yet keeps what `python` keeps of an extension."""

import pytest

LIBRARY = """
import collections, os

class Diary:
    def __init__(self, name):
        self.name = name

    def __del__(self, create=os.open, write=os.write, close=os.close, flags=os.O_CREAT | os.O_WRONLY):
        write(file := create(self.name, flags, 0o644), b"kept")
        close(file)

def session(Diary=Diary):
    try:
        yield
    finally:
        Diary("generator")

diary, entered = Diary("diary"), session()
queue = collections.deque([Diary("dropped")])
next(entered)
"""
PROGRAM = """
import os, library, keeper, own_preloaded, own_fresh

keeper.use()
in_main = keeper.make("in_main")
own_preloaded.held, own_fresh.held = keeper.make("in_preloaded"), keeper.make("in_fresh")
cycle = [keeper.make("in_cycle")]
cycle.append(cycle)
library.witness = keeper.make("taken_apart")
library.queue.clear()
assert os.path.exists("dropped")
"""
OBJECTS = "in_main in_preloaded in_fresh in_cycle diary dropped generator"
NATIVE = "module exit_handler static_object elf_destructor"


@pytest.fixture
def ending(cli, extension, contents):
    """Runs the program with one more line. Gives the files that it left, and whether its exit was quick."""

    def run(line="", preload="keeper,"):
        cli.write(LIBRARY, "lib/site-packages/library.py")
        for name in ("own_preloaded", "own_fresh"):
            cli.write("def in_a_cycle_with_its_globals(): pass", f"app/{name}.py")
        script = cli.write(PROGRAM + line, "app/main.py")
        env = {"PYTHONPATH": f"{extension['PYTHONPATH']}:{cli.folder}/lib/site-packages"}
        if preload is None:
            result = cli.python(script, env=env).ok()
        else:
            result = cli.run("--preload", f"{preload}library,own_preloaded", script, env=env).ok()
        assert result.stderr == ""
        files = contents(cli.folder)
        return files, files.pop("taken_apart", None) is None

    return run


def kept(more=""):
    return dict.fromkeys(f"{OBJECTS} {NATIVE} {more}".split(), "kept")


def test_what_python_keeps(ending):
    assert ending(preload=None) == (kept(), False)


@pytest.mark.parametrize(
    "preload",
    ["keeper,", "", pytest.param("keeper,torch,", marks=[pytest.mark.torch, pytest.mark.slow])],
    ids=["in the template", "in the rank", "before torch"],
)
def test_a_quick_exit_keeps_the_same(ending, preload):
    assert ending(preload=preload) == (kept(), True)


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("keeper.clean_up_last()", "last"),
        ("log = open('log', 'w'); log.write('kept')", "log"),
        ("import gc; gc.freeze()", ""),
        ("import gc; gc.unfreeze()", ""),
    ],
)
def test_a_rank_that_could_lose_something_takes_the_whole_exit(ending, line, more):
    assert ending(line) == (kept(more), False)
