"""get_args_parser, parse_args and run, used as Accelerate and torchtune use them."""

import argparse

import pytest

from rankrun.compat import torchrun

SHOW = "import os, sys; print(os.environ['RANK'], os.environ['ROLE_NAME'], *sys.argv[1:])"


@pytest.fixture(autouse=True)
def _in_folder(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)


@pytest.mark.torch
@pytest.mark.torch_from((2, 13), "an older torchrun lacks some of these flags")
def test_the_parser_gives_what_torchs_does(monkeypatch):
    from torch.distributed import run as theirs

    def shape(module):
        actions = module.get_args_parser()._actions
        return {it.dest: (set(it.option_strings), it.nargs, it.default, it.choices) for it in actions}

    def shared(flags):
        newer = {"log_line_prefix_template", "exit_barrier_timeout"} - shape(theirs).keys()
        return {key: it for key, it in flags.items() if key not in {"print_completion", *newer}}

    def compare(line):
        assert shared(shape(torchrun)) == shared(shape(theirs))
        ours, torchs = (vars(module.parse_args(line.split())) for module in (torchrun, theirs))
        assert shared(ours) == shared(torchs)

    compare("x.py")
    compare("--nnod=4 -t 0:1 --duplicate-stdout a,,b,c --master_port 7 --shutdown-timeout 3 -m x -- --tee")
    variables = {"NNODES": "2", "MAX_RESTARTS": "3", "STANDALONE": "1", "MODULE": "0", "LOGS_SPECS": "x"}
    for name, value in (variables | {"DUPLICATE_STDERR_FILTERS": "a,b", "NODE_RANK": "bad"}).items():
        monkeypatch.setenv(f"PET_{name}", value)
    compare("--node-rank 1 x.py")


def test_a_caller_moves_the_flags_into_its_own_parser(cli, capfd):
    own = argparse.ArgumentParser()
    own.add_argument("--timeout", default="its own")
    for action in torchrun.get_args_parser()._actions[1:]:
        own._add_action(action)
    assert "where the nodes meet" in own.format_help()
    torchrun.run(own.parse_args(["--nproc_per_node", "2", cli.write(SHOW), "--lr", "3"]))
    assert sorted(capfd.readouterr().out.splitlines()) == ["0 default --lr 3", "1 default --lr 3"]


def test_a_caller_fills_the_namespace_and_that_beats_the_variables(cli, capfd, port, monkeypatch):
    monkeypatch.setenv("PET_ROLE", "theirs")
    monkeypatch.setenv("PET_MODULE", "1")
    args = torchrun.parse_args(["unused"])
    filled = {"role": "default", "module": False, "master_port": str(port), "nproc_per_node": 1}
    vars(args).update(filled, training_script=cli.folder / cli.write(SHOW), use_env=False)
    assert torchrun.run(args) is None
    assert capfd.readouterr().out == "0 default --local-rank=0\n"


def test_parse_min_max_nnodes():
    assert [torchrun.parse_min_max_nnodes(text) for text in ("3", "2:20")] == [(3, 3), (2, 20)]
    with pytest.raises(RuntimeError, match="MIN:MAX"):
        torchrun.parse_min_max_nnodes("1:2:3")
    with pytest.raises(ValueError, match="int"):
        torchrun.parse_min_max_nnodes("2:")
