"""The parts of the warm start that need no other process."""

import copy
import os
import random
import sys
from types import ModuleType

import pytest
from support.warm_and_cold import project

from rankrun._warm import binaries, generators, origins, settings
from rankrun._warm.patches import Snapshot
from rankrun._warm.taint import ImportGraph, Part

__all__ = ["project"]


def graph_of(**imports):
    """The modules complete in the order given. `__` stands for a dot."""
    graph = ImportGraph()
    for name, used in imports.items():
        graph.imports[name.replace("__", ".")].update(used.split())
        graph.completed[name.replace("__", ".")] = 0
    return graph


def test_a_fault_taints_importers_and_submodules_and_the_rest_are_parts():
    graph = graph_of(fit="", fit__a="", bad="fit", bad__part="", other="", user="bad.part fit.a other")
    assert graph.verdict() is None
    graph.blame("bad", "reads RANK", for_one_rank=True)
    assert graph.tainted(set()) == {"bad", "bad.part", "user"}
    assert graph.verdict()[:3] == ("bad reads RANK", True, [Part(["fit", "fit.a"], {}), Part(["other"], {})])


def test_the_gravest_fault_is_the_verdict():
    graph = graph_of(a="", b="")
    graph.blame("a", "reads RANK", for_one_rank=True)
    graph.blame("b", "reads RANK", for_one_rank=True)
    graph.blame("b", "leaves threads running")
    graph.blame("b", "reads WORLD_SIZE", for_one_rank=True)
    assert graph.verdict()[:2] == ("b leaves threads running", False)


def test_a_part_gets_the_constants_set_before_it_and_none_follows_a_computed_value():
    graph = graph_of(first="", second="", third="", bad="first second third")
    graph.writes += [("bad", "CONSTANT", "1"), ("bad", "COMPUTED", None)]
    graph.completed.update(second=1, third=2, bad=2)
    graph.blame("bad", "raises KeyError")
    assert graph.verdict().parts == [Part(["first"], {}), Part(["second"], {"CONSTANT": "1"})]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("value = 2", "lib.value"),
        ("added = 2", "lib.added"),
        ("del value", "lib.value"),
        ("table['b'] = 2", "lib.table"),
        ("items.insert(0, 'first')", "lib.items"),
        ("items.append('last')", "lib.items"),
        ("items.remove('b')", "lib.items"),
        ("names.add('b')", "lib.names"),
        ("Kind.method = print", "lib.Kind.method"),
        ("Kind.table['b'] = 2", "lib.Kind.table"),
    ],
)
def test_an_edit_is_found_once_and_can_be_taken_back_and_repeated(change, name):
    lib, snapshot = ModuleType("lib"), Snapshot()
    exec("value, table, items, names = 1, {'a': 1}, ['a', 'b'], {'a'}\nclass Kind: table = {}", vars(lib))

    def state():
        return copy.deepcopy([{k: v for k, v in vars(it).items() if k[0] != "_"} for it in (lib, lib.Kind)])

    snapshot.add_module("lib", lib, deeply=True)
    before = state()
    exec(change, vars(lib))
    after, [edit] = state(), snapshot.edits()
    assert edit.name == name and snapshot.edits() == []
    edit.revert()
    assert state() == before
    edit.apply()
    assert state() == after


def test_a_value_that_cannot_be_compared_is_still_seen_to_change():
    class Array:
        def __eq__(self, other):
            raise ValueError("ambiguous")

    table, snapshot = {"a": Array()}, Snapshot()
    snapshot.add("table", table)
    assert snapshot.edits() == []
    table["a"] = Array()
    [edit] = snapshot.edits()
    assert not edit.collides()
    table["a"] = "another's"
    assert edit.collides()


def test_changes_have_names_and_no_values(monkeypatch, tmp_path):
    before = settings.current()
    monkeypatch.setenv("LIB_TOKEN", "secret")
    monkeypatch.setenv("OLDPWD", "/restless")
    monkeypatch.setattr(sys, "argv", [*sys.argv, "secret"])
    monkeypatch.setattr(sys, "path", [*sys.path, "/added"])
    monkeypatch.chdir(tmp_path)
    changes = settings.changes(before, settings.current())
    assert changes[:3] == (["LIB_TOKEN"], [], ["working folder", "arguments"])
    assert settings.changes(before, before) == settings.NO_CHANGES
    assert changes.union(settings.NO_CHANGES).variables == ["LIB_TOKEN"]


def test_a_variable_that_only_native_code_has_is_seen_and_carried_over():
    before = settings.current()
    os.putenv("LIB_NATIVE", "a=b")
    after = settings.current()
    settings.carry_over(after, before)
    assert after.native_variables["LIB_NATIVE"] == "a=b" and "LIB_NATIVE" not in after.variables
    assert settings.changes(before, after).variables == ["LIB_NATIVE"]
    assert settings.current() == before


def test_carrying_over_keeps_what_else_is_on_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", ["ours", "a", "b"])
    here = settings.current()
    settings.carry_over(here._replace(path=["a", "b"]), here._replace(path=["first", "a", "last"]))
    assert sys.path == ["first", "ours", "a", "last"]


def test_another_order_of_the_path_changes_what_every_folder_offers(tmp_path):
    here, folders = settings.current(), [str(tmp_path / name) for name in "ab"]
    for name in "ab":
        (tmp_path / name / f"in_{name}").mkdir(parents=True)
    changes = settings.changes(here._replace(path=folders), here._replace(path=folders[::-1]))
    assert changes.offered == ["in_a", "in_b"]
    assert str(tmp_path) not in str(changes)  # it is stored, and a path may come from a secret


def test_a_native_library_may_read_only_the_variables_that_it_spells_out(project):
    names = '"LIB_VERBOSE", "MODE", "SEEDLING", "KMP_", "AFFINITY"'
    project.compile("lib.so", f"const char *names[] = {{{names}}}; void NOT_A_CONSTANT(void) {{}}")
    asked = ["LIB_VERBOSE", "MODE", "KMP_AFFINITY", "SEED", "ODE", "LIB_QUIET", "KMP_OTHER", "NOT_A_CONSTANT"]
    assert [name for name in asked if binaries.mentions(str(project.root / "lib.so"), name)] == asked[:3]
    assert binaries.mentions(str(project.root / "gone.so"), "ANYTHING")


@pytest.fixture
def own_random():
    state = random.getstate()
    yield
    random.setstate(state)


@pytest.mark.usefixtures("own_random")
@pytest.mark.parametrize("draws", [1, 5000])
def test_drawing_is_told_from_seeding(draws):
    watch = generators.GeneratorWatch()
    assert watch.used() == []
    random.getrandbits(32 * draws)
    assert (watch.used(), watch.seeded()) == (["random"], {})
    random.seed(7)
    restore = watch.seeded()["random"]
    generators.reseed("random")
    assert random.getstate() != random.Random(7).getstate()
    restore()
    assert random.getstate() == random.Random(7).getstate()


@pytest.mark.parametrize(
    ("file", "origin"),
    [
        ("env/site-packages/thing/__init__.py", origins.LIBRARY),
        ("usr/dist-packages/thing.py", origins.LIBRARY),
        ("target/thing/inner/thing.py", origins.LIBRARY),
        ("target/thing/__init__.py", origins.LIBRARY),
        ("my-packages/thing/__init__.py", origins.OWN),
        ("site-packages.old/thing.py", origins.OWN),
    ],
)
def test_a_module_is_sorted_by_where_its_file_is(cli, file, origin):
    cli.write("thing/__init__.py,,\n", "target/thing-1.0.dist-info/RECORD")
    assert origins.Origins().of_file("thing", str(cli.folder / file)) == origin


def test_a_module_is_sorted_by_its_name_without_being_imported(cli, monkeypatch):
    cli.write("raise SystemExit", "own_module.py")
    monkeypatch.syspath_prepend(cli.folder)
    names = ["sys", "json.decoder", "rankrun", "pytest", "own_module.part", "no_such_module"]
    assert [*map(origins.Origins().of, names)] == [*["standard"] * 3, "library", "own", "absent"]
