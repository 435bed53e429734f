"""Reading the words of subcommands, with no job run."""

import pytest

from rankrun._base.errors import UsageError
from rankrun._cli.explain import help_text
from rankrun._cli.main import SUBCOMMANDS, dispatch
from rankrun._cli.syntax import Flag, Syntax

FLAGS = [Flag("--rank", "N", read=int, repeats=True), Flag("--follow", short="-f")]


@pytest.mark.parametrize(
    ("line", "values", "others"),
    [
        ("job --rank 1 -f --rank=0", {"rank": [1, 0], "follow": True}, ["job"]),
        ("--ra -1 job --fol", {"rank": [-1], "follow": True}, ["job"]),
        ("-f -- --rank", {"follow": True}, ["--rank"]),
    ],
)
def test_flags_go_before_or_after_the_job(line, values, others):
    assert Syntax("logs", abbreviated=FLAGS, runs_program=False).split(line.split()) == (values, others)


def test_a_program_keeps_all_its_words():
    syntax = Syntax("run", abbreviated=FLAGS, runs_program=True)
    assert syntax.split(["-f", "x.py", "--", "--r"]) == ({"follow": True}, ["x.py", "--", "--r"])


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_subcommand_is_named_in_the_help_and_has_its_own(name, capsys):
    assert name in help_text().splitlines()[1].split()[1].split("|")
    assert dispatch([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: rankrun {name} ")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("stop a b", "takes one job, so leave out 'b'"),
        ("logs --rank", "--rank needs a value"),
        ("-np 2 x", "there is no option -np. Did you mean -n?"),
        ("stacks --rank one", "--rank needs a whole number, not 'one'"),
        ("logs --folow", "Did you mean --follow"),
        ("ps -n 4", "no option -n. See rankrun ps --help.$"),
        ("stop --force=no", "takes no value"),
    ],
)
def test_bad_usage(line, said):
    with pytest.raises(UsageError, match=said):
        dispatch(line.split())


def test_bad_usage_exits_with_2(cli):
    assert cli.run("ps", "--bogus").returncode == 2
