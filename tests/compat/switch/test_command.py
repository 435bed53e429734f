"""`python -m rankrun.compat` runs a program as Python would."""

import os

import pytest

SHOW = "import sys; print(__name__, __spec__ and __spec__.name, __file__, sys.argv, sys.path); sys.exit(3)"


@pytest.fixture
def switched(cli):
    for name, text in {"bin/tool": SHOW, "bin/wrapper": "#!/bin/sh\nexec tool $@", "show.py": SHOW}.items():
        (cli.folder / cli.write(text, name)).chmod(0o755)
    env = {"PATH": f"{cli.folder}/bin:{os.environ['PATH']}"}
    return lambda line: cli.python("-m", "rankrun.compat", *line.split(), env=env)


@pytest.mark.parametrize(
    ("line", "plain"), [("show.py", "show.py"), ("-m show", "-m show"), ("tool", "{}/bin/tool")]
)
def test_the_program_cannot_tell(cli, switched, line, plain):
    expected = cli.python(*plain.format(cli.folder).split(), "-h")
    assert switched(f"{line} -h") == expected
    assert expected.returncode == 3


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "usage:"),
        ("-n 2 show.py", "the program comes first"),
        ("missing", "no command 'missing'"),
        ("missing.py", "no script 'missing.py'"),
        ("-m missing", "no module 'missing'"),
        ("wrapper", "is no Python program"),
    ],
)
def test_bad_usage(switched, line, said):
    result = switched(line)
    assert result.returncode == 2
    assert said in result.stderr
