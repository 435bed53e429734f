"""A node turns the driver's wish into its own Python, folder, sys.path and variables."""

import sys

import pytest

from rankrun._agent.runtime import resolve
from rankrun._model.program import Program
from rankrun._wire.runtime import Runtime, VariablePolicy

PROGRAM = Program("script", "train.py", ["--fast"])
POLICY = VariablePolicy({"PYTHONHASHSEED": "7"}, "none", {}, None, {}, [])


def resolved(python=None, folder="/", path=None, **policy):
    """Gives the NodeRuntime, or the reason for a refusal."""
    answers, wish = [], Runtime(python, folder, path, POLICY._replace(**policy))
    resolve(wish, PROGRAM, None, None, done=answers.append, failed=answers.append, note=answers.append)
    [answer] = answers
    return answer


def test_the_agents_own_interpreter_is_the_default():
    assert (resolved().python, resolved("pypy3").python) == (sys.executable, "pypy3")


def test_the_program_gets_the_wished_path():
    assert resolved().program == PROGRAM
    assert resolved(path=["/project"]).program == PROGRAM._replace(path=["/project"])


def test_a_missing_folder_is_refused(tmp_path):
    assert resolved(folder=str(tmp_path)).folder == str(tmp_path)
    assert f"{tmp_path}/gone does not exist here" in resolved(folder=f"{tmp_path}/gone")


def test_each_source_of_variables_beats_the_one_before(monkeypatch):
    for name in "BCD":
        monkeypatch.setenv(name, "node")
    env = resolved(
        defaults=POLICY.defaults | dict.fromkeys("ABCD", "default"),
        inherit="all",
        forwarded=dict.fromkeys("CD", "driver"),
        overrides={"D": "option"},
    ).env
    assert [env[name] for name in "ABCD"] == ["default", "node", "driver", "option"]


@pytest.mark.parametrize(
    ("inherit", "kept"),
    [("all", {"HOME", "PMI_RANK", "OTHER"}), ("minimal", {"HOME", "PMI_RANK"}), ("none", set())],
)
def test_how_much_of_the_nodes_environment_counts(monkeypatch, inherit, kept):
    names = {"HOME", "PMI_RANK", "OTHER", "RANK"}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names & resolved(inherit=inherit).env.keys() == kept


def test_a_random_hash_seed_is_the_same_for_all_ranks():
    assert resolved(overrides={"PYTHONHASHSEED": "random"}).env["PYTHONHASHSEED"] == "7"
