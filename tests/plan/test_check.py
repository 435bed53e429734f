"""Mistakes in a program that are found before any rank starts."""

import sys

import pytest

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.check import check_program

FILES = {
    "good.py": b"print('\\d')",
    "latin.py": b"# coding: latin-1\nprint('\xe9')",
    "bad.py": b"x = 1\ndef broken(:\n",
    "outside.py": b"return 1",
    "binary": b"\x7fELF\0\0",
    "empty/data.txt": b"",
    "app/__main__.py": b"",
    "pkg/__init__.py": b"",
    "pkg/train.py": b"",
    "open/__init__.py": b"__path__.append('elsewhere')",
}


@pytest.fixture
def check(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return lambda kind, target, **options: check_program(
        Program(kind, target, []), Options(**options), str(tmp_path)
    )


@pytest.mark.parametrize(
    ("kind", "target", "words"),
    [
        ("script", "missing.py", "no script 'missing.py'"),
        ("script", "good.py/inner.py", "no script"),
        ("script", "ls", "--no-python"),
        ("script", "stakcs", "subcommand, see rankrun --help"),
        ("script", "python3", "Leave that word out"),
        ("script", "empty", "no __main__.py"),
        ("script", "bad.py", r'File "bad.py", line 2\n    def broken\(:\n +\^\nSyntaxError'),
        ("script", "outside.py", "'return' outside function"),
        ("script", "binary", "--no-python"),
        ("code", "print(", r"(?s)-c.*\^"),
        ("module", "missing", "no module 'missing'"),
        ("module", "pkg.missing", "no module 'pkg.missing'"),
        ("module", ".train", "no module"),
        ("module", "", "no module"),
        ("module", "pkg", "no __main__.py"),
        ("module", "good.py", "Leave out -m"),
    ],
)
def test_mistakes(check, kind, target, words):
    with pytest.raises(UsageError, match=words):
        check(kind, target)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("script", "good.py"),
        ("script", "latin.py"),
        ("script", "app"),
        ("script", "/dev/null"),
        ("module", "app"),
        ("module", "pkg.train"),
        ("module", "open.found_later"),
        ("module", "json.tool"),
        ("module", "site"),
        ("command", "missing"),
    ],
)
def test_what_python_would_run_passes(check, kind, target):
    assert check(kind, target) is None


@pytest.mark.parametrize("options", [{"python": "/another/python"}, {"envfile": "activate"}])
def test_another_interpreter_is_given_the_benefit_of_the_doubt(check, options):
    check("script", "bad.py", **options)
    check("module", "missing", **options)
    with pytest.raises(UsageError):
        check("script", "missing.py", **options)


def test_checking_runs_nothing(check, tmp_path):
    (tmp_path / "pkg/__init__.py").write_text("raise SystemExit('imported')")
    check("module", "pkg.train", preload=("pkg.train",))
    assert "pkg" not in sys.modules
