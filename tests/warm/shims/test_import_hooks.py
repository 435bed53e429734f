"""Every way to import still passes the two functions that the shim replaces, and no program notices them."""

import builtins
import importlib
import importlib.util
import sys
import traceback
import types
from contextlib import contextmanager

import pytest

from rankrun._warm.shims import import_hooks


class Watcher:
    def __init__(self, ready_made=None):
        self.heard, self._ready_made = [], ready_made or {}

    def asking(self, name, scope, names, level):
        return self._hear("asking", name, *names)

    def answered(self, token):
        self._hear("answered", token)

    def loading(self, name):
        if name in self._ready_made:
            sys.modules[name] = self._ready_made[name]
        return self._hear("loading", name)

    def loaded(self, token, error):
        self._hear("loaded", token, *[type(error)] * bool(error))

    def _hear(self, event, name, *details):
        if name.startswith("watched"):
            self.heard.append((event, name, *details))
            return name


@contextmanager
def watching(watcher=None, **options):
    import_hooks.watch(watcher := watcher or Watcher(), **options)
    try:
        yield watcher.heard
    finally:
        import_hooks.watch(None)


@pytest.fixture(autouse=True)
def modules(cli, monkeypatch):
    cli.write("", "watched/__init__.py")
    cli.write("", "watched/part.py")
    cli.write("1 / 0", "watched_broken.py")
    cli.write("import warnings; warnings.warn('old', stacklevel=2)", "watched_old.py")
    monkeypatch.syspath_prepend(cli.folder)
    yield
    for name in [name for name in sys.modules if name.startswith("watched")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "code",
    [
        "import watched.part",
        "from watched import part",
        "__import__('watched.part')",
        "import importlib; importlib.import_module('watched.part')",
        "import pickle; pickle.loads(b'cwatched.part\\n__name__\\n.')",  # from native code
    ],
)
def test_each_way_to_load_a_module_is_heard(code):
    with watching(statements=False) as heard:
        exec(code, {})
    names = ("watched", "watched.part")
    assert set(heard) == {(event, name) for event in ("loading", "loaded") for name in names}


def test_a_statement_is_heard_even_if_its_module_is_loaded():
    importlib.import_module("watched.part")
    with watching() as heard:
        exec("from watched import part", {})
    assert heard == [("asking", "watched", "part"), ("answered", "watched")]


def test_a_search_is_no_load_and_finds_the_modules_own_spec(cli):
    with watching() as heard:
        spec = importlib.util.find_spec("watched")
    assert heard == [] and spec.origin == str(cli.folder / "watched/__init__.py")


def test_a_watcher_may_supply_the_module():
    scope, ready = {}, types.ModuleType("watched_broken")
    with watching(Watcher({"watched_broken": ready})):
        exec("import watched_broken", scope)
    assert scope["watched_broken"] is ready


def test_a_failure_is_heard_and_has_pythons_own_traceback():
    def files():
        with pytest.raises(ZeroDivisionError) as caught:
            import watched_broken  # noqa: F401
        return [frame.filename for frame in traceback.extract_tb(caught.tb)]

    plain = files()
    with watching() as heard:
        assert files() == plain
    assert heard[-1] == ("loaded", "watched_broken", ZeroDivisionError)


def test_a_warning_names_the_importer():
    with pytest.warns(UserWarning) as shown, watching():
        import watched_old  # noqa: F401
    assert [warning.filename for warning in shown] == [__file__]


def test_nothing_is_left_afterwards():
    plain = builtins.__import__
    with watching() as heard:
        pass
    importlib.import_module("watched")
    assert heard == [] and builtins.__import__ is plain


def test_a_librarys_own_hook_stays(monkeypatch):
    plain = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", plain)  # so that it is put back
    with watching():
        theirs = builtins.__import__ = lambda *args, **options: plain(*args, **options)
    assert builtins.__import__ is theirs


@pytest.mark.torch
@pytest.mark.slow
def test_torch_compiles_nothing_of_the_watcher(plain_torch):
    plain_torch.check("""
        import importlib, types
        from rankrun._warm.shims import import_hooks

        graphs, heard = [], []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward

        def loading(name):
            if name == "colorsys":
                heard.append(torch.ones(1).cos())

        def step(x):
            x = x.sin()
            importlib.import_module("colorsys")
            return x + 1

        compiled = torch.compile(step, backend=backend)
        import_hooks.watch(types.SimpleNamespace(loading=loading), statements=False)
        compiled(torch.ones(1))
        assert heard and "sin" in str(graphs) and "cos" not in str(graphs), (heard, graphs)
    """)
