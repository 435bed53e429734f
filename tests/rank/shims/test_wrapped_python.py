"""A Python below a --no-python command starts as it would anywhere else."""

import sys

import pytest
from support.pythons import other_pythons
from support.running import RANKRUN

SHOW = (
    "import sys; print((sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', None), "
    "'rankrun' in sys.modules, sys.excepthook is sys.__excepthook__))"
)
PYTHONS = [sys.executable, *other_pythons(7, major=2), *other_pythons(6, 9, 10, 12, 13)]


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True], ids=["plain", "with a sitecustomize"])
def test_any_python_has_its_own_path_and_sitecustomize_and_no_rankrun(cli, own):
    cli.write("print('customized')", "site/sitecustomize.py")
    path = str(cli.folder / "site") * own
    words = ["sh", "-c", 'for python; do "$python" -Bc "$0"; done', SHOW, *PYTHONS]
    direct = cli.run(*words, command=[], env={"PYTHONPATH": path or None}).ok()
    assert cli.run(f"--env=PYTHONPATH={path}", "--no-python", *words) == direct
    assert direct.stdout.count("customized") == len(PYTHONS) * own


@pytest.mark.slow
@pytest.mark.parametrize("python", [sys.executable, *other_pythons(10, 12, 13)])
def test_an_exception_is_found_in_a_python_that_has_no_rankrun(cli, python):
    cli.write("print('not the standard one')", "json.py")
    script = cli.write("raise OSError('no data')")
    result = cli.run("--env=PYTHONPATH=", "--no-python", "sh", "-c", f"{python} {script}; exit $?")
    assert (result.returncode, result.stdout) == (1, "") and "raised OSError\n" in result.stderr, result


def test_an_error_that_a_console_has_shown_did_not_end_the_program(cli):
    script = cli.write("import code\ncode.InteractiveInterpreter().runsource('1 / 0')\nexit(1)")
    result = cli.run("--no-python", sys.executable, script)
    assert "exited with code 1" in result.stderr, result


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=$PYTHONPATH:elsewhere",
        "PYTHONPATH=${PYTHONPATH:-.}",
        '[ -z "$PYTHONPATH" ] && PYTHONPATH=.',
        '. "$(dirname "$0")/bin/path.sh"',
        "here=.; . $here/bin/path.sh",
    ],
)
def test_a_script_that_counts_on_an_empty_pythonpath_still_finds_its_modules(cli, line):
    cli.write("print('found')", "library.py")
    cli.write("PYTHONPATH=${PYTHONPATH:-.}", "bin/path.sh")
    program = cli.write("import library", "bin/train.py")
    wrapper = cli.write(f"{line}\nexport PYTHONPATH\n{sys.executable} {program}", "wrap.sh")
    assert cli.run("--env=PYTHONPATH=", "--no-python", "sh", wrapper).ok().stdout == "found\n"


def test_the_folder_that_an_empty_pythonpath_adds_comes_before_the_installed_packages(cli):
    cli.write("print('found')", "psutil.py")
    program = cli.write("import psutil", "bin/train.py")
    wrapper = cli.write(f"export PYTHONPATH=$PYTHONPATH:elsewhere\n{sys.executable} {program}", "wrap.sh")
    assert cli.run("--env=PYTHONPATH=", "--no-python", "sh", wrapper).ok().stdout == "found\n"


def test_make_keeps_its_default_for_pythonpath(cli):
    cli.write("export PYTHONPATH ?= src\nall: ; @echo $(PYTHONPATH)", "Makefile")
    assert (
        cli.run("-u", "PYTHONPATH", *RANKRUN, "--no-python", "make", "-s", command=["env"]).ok().stdout
        == "src\n"
    )


def test_an_empty_variable_keeps_rankrun_out(cli):
    words = ["--env=RANKRUN_AGENT=", "--env=PYTHONPATH=mine", "--no-python", "printenv", "PYTHONPATH"]
    assert cli.run(*words).ok().stdout == "mine\n"
