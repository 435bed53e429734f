"""Each way to read or say a thing still passes the place where the shim listens, and none stays patched."""

import argparse
import builtins
import io
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from rankrun._warm.shims import import_spies


def test_each_way_to_ask_for_a_variable_is_noted_but_no_search(monkeypatch):
    monkeypatch.setenv("INDEXED", "1")
    plain, read, searchers = type(os.environ), [], []
    with import_spies.variables(read.append, searched=searchers.append):
        found = os.environ["INDEXED"], os.environ.get("GOT"), os.getenv("ASKED"), "TESTED" in os.environ
        os.getenvb(b"AS_BYTES")
        matches = [name for name, value in os.environ.items() if name.startswith("INDEXE") and value]
    assert found == ("1", None, None, False) and matches == ["INDEXED"] and searchers
    assert read == ["INDEXED", "GOT", "ASKED", "TESTED", "AS_BYTES"] and type(os.environ) is plain


@pytest.mark.parametrize("copy", [dict, lambda it: it.copy(), lambda it: dict(it.items())])
def test_a_copy_of_the_variables_that_is_kept_reads_them_all(copy):
    read = set()
    with import_spies.variables(read.add):
        kept = copy(os.environ)
    assert kept == os.environ and read == set(os.environ)


def test_a_variable_that_is_set_is_noted(monkeypatch):
    written = []
    with import_spies.variables(str, lambda name, value, frame: written.append((name, value))):
        monkeypatch.setenv("GIVEN", "1")
    assert written == [("GIVEN", "1")] and os.environ["GIVEN"] == "1"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda: None, set()),
        (lambda: sys.argv[0], {"name"}),
        (lambda: sys.argv[1:], {"arguments"}),
        (lambda: "--fast" in sys.argv, {"arguments"}),
        (lambda: len(sys.argv), {"arguments"}),
        (lambda: " ".join(sys.argv), {"arguments"}),
        (lambda: argparse.ArgumentParser("it").parse_known_args(), {"arguments"}),
    ],
)
def test_a_use_of_the_arguments_is_noted(monkeypatch, use, expected):
    monkeypatch.setattr(sys, "argv", plain := ["train.py", "--fast"])
    used, answer = set(), use()
    with import_spies.arguments(used.add):
        assert use() == answer
    assert used == expected and sys.argv is plain == ["train.py", "--fast"]


@pytest.mark.parametrize(("use", "expected"), [(len, {"CPU count"}), (sorted, {"CPU count", "CPUs"})])
def test_the_count_of_cpus_is_told_from_their_numbers(use, expected):
    used, answer = set(), use(os.sched_getaffinity(0))
    with import_spies.cpus(used.add):
        assert use(os.sched_getaffinity(0)) == answer
    assert used == expected


@pytest.mark.parametrize(
    "use",
    [
        lambda path: open(path).close(),
        Path.read_text,
        Path.read_bytes,
        lambda path: os.path.exists(path),
        lambda path: os.path.isfile(path),
    ],
)
def test_a_file_that_is_read_or_looked_for_is_noted(tmp_path, use):
    used, path = [], tmp_path / "settings"
    with import_spies.files(lambda path, *_: used.append(path)):
        path.write_text("")
        assert used == []
        use(path)
    assert [*map(Path, used)] == [path]


def test_a_spy_that_a_module_has_kept_only_passes_its_calls_on():
    used, plain = [], open
    with import_spies.files(used.append):

        class Kept:
            opener = open

    Kept().opener(__file__).close()
    assert used == [] and builtins.open is io.open is plain


def test_a_wanted_modules_exit_handler_is_registered_only_later(cli):
    code = """
import atexit, sys
from rankrun._warm.shims import import_spies
later = []
with import_spies.exit_handlers("library".__eq__, later.append):
    exec("atexit.register(print, 'library')", {"__name__": "library", "atexit": atexit})
    atexit.register(print, "other")
for register in later if sys.argv[1:] else ():
    register()
"""
    assert cli.python("-c", code).ok().lines == ["other"]
    assert cli.python("-c", code, "asked for").ok().lines == ["library", "other"]


def test_what_is_printed_and_logged_is_said_later_in_order(cli):
    code = """
import logging, sys
from rankrun._warm.shims import import_spies
later, unlogged, used = [], [], []
with import_spies.output(later.append, lambda _, level: unlogged.append(level), used.append):
    print("first")
    logging.getLogger("library").warning("second")
    logging.getLogger("library").info("too low")
    print("third", file=sys.stderr)
    sys.stdout.buffer.write(b"fourth")
    logging.getLogger("library").hasHandlers()
print(unlogged, used)
sys.stderr = sys.stdout
logging.basicConfig(format="logged %(message)s")
for say in later:
    say()
"""
    result = cli.python("-u", "-c", code).ok()
    assert (result.stdout, result.stderr) == (
        "[20] ['log handlers']\nfirst\nlogged second\nthird\nfourth",
        "",
    )


def test_a_warning_meets_the_filters_of_the_later_moment(cli):
    code = """
import sys, warnings
from rankrun._warm.shims import import_spies
later = []
with import_spies.warned(later.append):
    warnings.warn("shown")
    warnings.warn("filtered")
import_spies.set_warning_filters([])
warnings.filterwarnings("ignore", "filtered", module="__main__")
print("later", file=sys.stderr)
for say in later:
    say()
"""
    lines = cli.python("-c", code).ok().stderr.splitlines()
    assert [line for line in lines if line[0] != " "] == ["later", "<string>:6: UserWarning: shown"]


def test_new_filters_count_also_for_a_warning_that_was_seen_before():
    def warn():
        warnings.warn("again", stacklevel=1)

    with warnings.catch_warnings(record=True) as shown:
        for action in ("default", "default", "ignore"):
            import_spies.set_warning_filters([(action, None, Warning, None, 0)])
            warn()
            warn()
    assert len(shown) == 2


def test_a_loggers_handlers_are_noted_before_their_first_change():
    noted, logger, handler = [], logging.Logger("library"), logging.NullHandler()
    with import_spies.log_handlers(lambda handlers: noted.append((handlers, len(handlers)))):
        logger.addHandler(handler)
        logger.addHandler(logging.NullHandler())
        logger.removeHandler(handler)
    assert noted == [(logger.handlers, 0)] and len(logger.handlers) == 1
    logger.handlers = []
    noted[0][0].insert(0, handler)
    assert logger.handlers == [handler]


def test_a_temporary_folder_is_noted():
    made = []
    with import_spies.temporary_folders(made.append), tempfile.TemporaryDirectory() as folder:
        assert made == [folder]


def test_the_standard_tables_are_the_ones_that_imports_add_to(cli):
    code = """
import copy, copyreg, logging, multiprocessing, sys
from rankrun._warm.shims import import_spies
tables = import_spies.standard_tables()
before = {name: copy.copy(table) for name, table in tables.items()}
sys.meta_path.append(None), sys.path_hooks.append(None), logging.basicConfig(), copyreg.pickle(slice, repr)
multiprocessing.set_start_method("spawn")
print([name for name in tables if tables[name] == before[name]])
"""
    assert cli.python("-c", code).ok().stdout == "[]\n"


@pytest.mark.parametrize("use", [lambda it: os.listdir(it), lambda it: list(it.glob("*"))])
def test_a_folder_that_is_listed_is_noted_as_such(tmp_path, use):
    listed = []
    with import_spies.files(lambda path, is_listed=False: is_listed and listed.append(Path(path))):
        use(tmp_path)
    assert listed == [tmp_path]
