"""One declaration gives an option its flag, its check and its keyword."""

import inspect
import pathlib
import pickle
import pydoc
import subprocess
import sys
import typing

import pytest

import rankrun
from rankrun._base.errors import UsageError
from rankrun._cli.flags import OWN, TORCHRUN
from rankrun._model.options import Options
from rankrun._plan.options import OPTIONS, checked


def test_every_option_has_a_flag_and_a_keyword_with_its_default():
    keywords = inspect.signature(rankrun.Launcher).parameters
    page = pydoc.render_doc(rankrun.Launcher)
    for name, option in OPTIONS.items():
        assert name in {flag.key for flag in (TORCHRUN if option.torchrun else OWN)}
        assert keywords[name].default == getattr(Options(), name) == option.default
        assert keywords[name].annotation == option.type
        assert f"{name}: " in page and name in typing.get_type_hints(rankrun.Launcher.__init__)


@pytest.mark.parametrize("name", ["timout", "submitted", "options"])
def test_an_unknown_keyword_is_a_type_error(name):
    with pytest.raises(TypeError, match=f"Launcher.* unexpected keyword argument '{name}'"):
        rankrun.Launcher(**{name: 1})


def test_only_the_number_of_ranks_goes_by_position():
    with pytest.raises(TypeError, match="positional"):
        rankrun.Launcher(2, "gloo")


@pytest.mark.parametrize(
    ("name", "value"),
    [("n", 0), ("via", "post"), ("master_port", 70000), ("grace", -1), ("preload", "a b"), ("env", ["A"])],
)
def test_an_error_says_whose_value_is_bad(name, value):
    with pytest.raises(UsageError) as caught:
        checked(Options(**{name: value}))
    assert caught.value.option == name


def test_checking_gives_plain_values():
    options = checked(Options(log_dir=pathlib.Path("logs"), preload="a, b", env={"A": 1}))
    assert (options.log_dir, options.preload, options.env) == ("logs", ("a", "b"), {"A": "1"})
    assert pickle.loads(pickle.dumps(options)) == checked(options) == options


def test_a_type_checker_sees_the_keywords(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "import pathlib, rankrun",
        "rankrun.Launcher(2, backend=None, timeout=3, log_dir=pathlib.Path())",
        "rankrun.Launcher(timeout='soon')",
        "rankrun.Launcher(timout=3)",
    ]
    argv = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "-c", "\n".join(lines)]
    said = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=170).stdout
    assert [line.split(":")[1] for line in said.splitlines() if ": error:" in line] == ["3", "4"], said
