"""--envfile on other nodes, where it may also have to provide the agent's interpreter."""

import sys

import pytest
from cluster.ways import SSH, Way, each_way

# As `module load` does, it does nothing the second time.
ONCE = '[ $# = 0 ] && [ -z "$LOADED" ] || return 0\nLOADED=1\n{}\nPATH="${{BASH_SOURCE%/*}}/bin:$PATH"\n'


@pytest.fixture
def run(cli, lab):
    cli.write(f'#!/bin/sh\nexec {sys.executable} "$@"\n', "bin/site-python")
    (cli.folder / "bin/site-python").chmod(0o755)

    def run(text, way=SSH):
        (cli.folder / "env.sh").write_bytes(text.encode())
        return way.run(cli, lab, "--python=site-python", "--envfile=env.sh", "-c", "print('ran')")

    return run


@each_way("ssh", "slurm", "mpich")
def test_a_file_from_windows_provides_the_interpreter_and_complains_once(run, way):
    result = run("\ufeff" + ONCE.format("cd /no/folder").replace("\n", "\r\n"), way).ok()
    assert result.lines == ["ran"] * 3
    assert result.stderr.count("env.sh: line 3: cd: /no/folder") == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (ONCE.format("no_module load"), "env.sh: line 3: no_module: command not found"),
        ("no_module load python\n", "env.sh: line 1: no_module: command not found"),
        ("TOKEN=hunter2 (\n", "env.sh: line 1: syntax error"),
        ("A\0=\0", "UTF-16"),
    ],
    ids=["the agent starts", "it does not", "syntax", "UTF-16"],
)
def test_a_broken_file_stops_the_start(run, text, said):
    result = run(text)
    assert (result.returncode, result.stdout) == (125, "")
    assert result.stderr.count(said) == 1
    assert "hunter2" not in result.stderr


def test_a_file_that_comes_with_the_project_is_sourced_for_the_ranks(cli, lab):
    project = lab.path("login", "/run/with-envfile")
    project.mkdir(exist_ok=True)
    (project / "env.sh").write_text("export SAID=yes\n")
    way = Way(SSH.words, ("env", "--chdir=/run/with-envfile"))
    assert way.run(cli, lab, "--envfile=env.sh", "--no-python", "printenv", "SAID").ok().lines == ["yes"] * 3
