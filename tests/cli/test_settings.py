"""[tool.rankrun] in pyproject.toml, and --profile."""

import json
import os
import shlex
import sys

import pytest

from rankrun._base.errors import UsageError
from rankrun._cli.main import SUBCOMMANDS
from rankrun._cli.settings import applied

PROFILE = "\n[tool.rankrun.profile.big]\n"


@pytest.fixture
def added(tmp_path, monkeypatch):
    """Gives the command line with these settings applied, but for the flag that says so."""
    monkeypatch.chdir(tmp_path)

    def added(table, line, **env):
        (tmp_path / "pyproject.toml").write_text("[tool.rankrun]\n" + table.replace("; ", "\n"))
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        words = applied(shlex.split(line), SUBCOMMANDS)
        assert applied(words, SUBCOMMANDS) == words
        assert text_of(applied(["--no-settings", *words], SUBCOMMANDS)) == text_of(words)
        return text_of(words)

    def text_of(words):
        return " ".join(word for word in words if word != "--no-settings")

    return added


@pytest.mark.parametrize(
    ("table", "line", "wanted"),
    [
        ("n = 2; grace = 1.5; cold = true", "x --profile p", "-n=2 --grace=1.5 --cold x --profile p"),
        ("max_restarts = 1; fetch = false; clean-env = false", "x", "--max-restarts=1 --no-fetch x"),
        ("hosts = ['a', 'b']; cmd = ['ssh', 'a b']", "x", "--hosts=a,b --cmd=ssh 'a b' x"),
        # Flags win, also in other words.
        ("n = 2; label = false", "-n 3 --label -- x", "-n 3 --label -- x"),
        ("hostfile = 'f'; via = 'mpi'", "--hosts a x", "--via=mpi --hosts a x"),
        ("via = 'queue'; cmd = 'q'; nnodes = 2", "--hosts a x", "--hosts a x"),
        ("hosts = 'a'; cmd = 'ssh -p 2'; n = 2", "--via local x", "-n=2 --via local x"),
        ("hosts = 'a'; cmd = 'ssh -p 2'", "--via mpi x", "--hosts=a --via mpi x"),
        ("nnodes = 2; nproc-per-node = 8", "-n 1 x", "-n 1 x"),
        ("n = 8; hosts = 'a'; on = 'h'", "--standalone --nproc 2 x", "--standalone --nproc 2 x"),
        ("preload = ['json']; keep-warm = 9", "--cold x", "--cold x"),
        ("env = {A = 1, B = 0.10}", "--env A=3 x", "--env=B=0.10 --env A=3 x"),
        ("on = 'h'; detach = true; n = 2", "--no-on --no-detach x", "-n=2 x"),
        ("n = 2", "--no-settings x", "x"),
        # A profile lies between the flags and the general table.
        (
            f"n = 2; cold = true; grace = 1{PROFILE}nnodes = 3; cold = false",
            "--profile big x",
            "--grace=1 --nnodes=3 x",
        ),
        (f"{PROFILE}n = 4", "x", "x"),
        # Each subcommand takes what it has a use for.
        ("account = 'a'; n = 2", "x", "-n=2 x"),
        ("time = 12:00:00; hosts = 'a'; cmd = 'ssh'; detach = true", "submit x", "submit --time=12:00:00 x"),
        ("n = 2; [tool.rankrun.submit]; gpus = 16", "submit x", "submit --gpus=16 x"),
        ("sbatch = ['--mem=1G', '-C a']", "submit --mem 2G x", "submit --sbatch=-C a --mem 2G x"),
        ("mem = '1G'", "submit --sbatch=--mem-per-cpu=2G x", "submit --sbatch=--mem-per-cpu=2G x"),
        ("hosts = 'a'; account = 'a'", "doctor --json", "doctor --hosts=a --json"),
        (f"{PROFILE}on = 'h'; qos = 'q'", "submit --profile big x", "--on=h submit --qos=q x"),
        (f"{PROFILE}on = 'h'; qos = 'q'", "--profile big submit x", "--on=h submit --qos=q x"),
        (f"{PROFILE}on = 'h'; n = 2", "--profile big ps", "--on=h ps"),
        ("on = 'h'", "logs -f", "logs -f"),
        ("on = 'h'", "--on g submit x", "--on g submit x"),
    ],
)
def test_what_the_settings_add(added, table, line, wanted):
    assert added(table, line) == wanted


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        ({"PET_NNODES": "2", "PET_NODE_RANK": "1"}, "--grace=1 x"),
        ({"PET_NPROC_PER_NODE": "2"}, "--hosts=a --on=h --grace=1 x"),
        ({"SLURM_JOB_ID": "1"}, "-n=4 --grace=1 x"),
        ({"TORCHELASTIC_RUN_ID": "of an outer job"}, "x"),
    ],
)
def test_the_surroundings_beat_the_general_table_but_not_a_profile(added, env, wanted):
    table = "n = 4; hosts = 'a'; on = 'h'; grace = 1"
    assert added(table, "x", **env) == wanted
    assert added(PROFILE + table, "--profile big x") == "-n=4 --hosts=a --on=h --grace=1 x"


@pytest.mark.parametrize(
    ("table", "line", "said"),
    [
        ("max-restart = 1", "x", "no setting 'max-restart'. Did you mean max-restarts?"),
        (f"{PROFILE}acount = 'a'", "x", "[tool.rankrun.profile.big] in "),
        ("[tool.rankrun.profiles.big]", "x", "Did you mean profile?"),
        (PROFILE, "--profile bgi x", "no profile 'bgi'. Did you mean big?"),
        (PROFILE, "--profile other x", "It has big."),
        (PROFILE, "--no-settings --profile big x", "Give one of them"),
        ("profile = 'big'", "x", "Write [tool.rankrun.profile.NAME]"),
        ("via = 'slrum'", "x", "Did you mean slurm?"),
        ("n = 'two'", "x", "pyproject.toml: -n needs a whole number, not 'two'"),
        ("n = [1]", "x", "n takes a number or a text"),
        ("nodes = 0", "x", "--nodes must be from 1"),
        ("cold = 'false'", "x", "cold must be true or false"),
        ("env = {A = true}", "x", "env.A takes a number or a text"),
        ("dry-run = true", "x", "Give --dry-run on the command line"),
        ("hosts = 'a'; hostfile = 'f'", "x", "pyproject.toml: --hosts and --hostfile both"),
        ("hosts = a", "x", "is not valid TOML: Invalid value (at line 2"),
    ],
)
def test_a_mistake_is_named(added, table, line, said):
    with pytest.raises(UsageError) as caught:
        added(table, line)
    assert said in str(caught.value)


def test_paths_are_from_the_file_and_the_search_ends_with_the_repository(added, tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/pyproject.toml").write_text("[project]\ndependencies = ['rankrun']")
    monkeypatch.chdir(tmp_path / "a/b")
    table = "envfile = 'e.sh'; python = 'env/python'; image = 'org/x:1'; ship-also = ['d', '/d']"
    wanted = f"--envfile=../../e.sh --python={tmp_path}/env/python --image=org/x:1"
    assert added(table, "x") == f"{wanted} --ship-also=../../d --ship-also=/d x"
    (tmp_path / "a/.git").mkdir()
    assert added(table, "x") == "x"
    with pytest.raises(UsageError, match="there is no profile 'big'"):
        added(table, "--profile big x")


@pytest.mark.root
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
def test_a_strangers_file_in_a_public_folder_is_passed_over(added, tmp_path):
    assert added("cmd = 'c'", "x") == "--cmd=c x"
    tmp_path.chmod(0o1777)
    os.chown(tmp_path / "pyproject.toml", 65534, 65534)
    assert added("cmd = 'c'", "x") == "x"


def test_a_file_from_windows_runs_a_job_and_dry_run_names_the_sources(cli):
    text = f"[tool.rankrun]\nn = 2\nenv.WORD = 'sésame'{PROFILE}grace = 3\n".replace("\n", "\r\n")
    file = cli.folder / "pyproject.toml"
    file.write_bytes(text.encode("utf-8-sig"))
    code = "import os; print(os.environ.get('WORD'))"
    assert cli.run("-c", code).ok().lines == ["sésame"] * 2
    assert cli.python("-m", "rankrun.compat.torchrun", cli.write(code)).ok().lines == ["None"]
    refused = cli.python("-m", "rankrun.compat.torchrun", "--profile", "big", "script.py")
    assert refused.returncode == 2 and "reads no settings" in refused.stderr

    words, env = ("--dry-run", "--profile", "big", "-c", "0"), {"PET_MAX_RESTARTS": "1"}
    assert json.loads(cli.run("--json", *words, env=env).ok().stdout)["origins"] == {
        "-n 2": f"[tool.rankrun] in {file}",
        "--env WORD": f"[tool.rankrun] in {file}",
        "--grace 3": f"[tool.rankrun.profile.big] in {file}",
        "--max-restarts 1": "PET_MAX_RESTARTS",
    }
    for subcommand in ([], ["submit"]):
        shown = cli.run(*subcommand, *words).ok().stdout
        assert f"-n 2: from [tool.rankrun] in {file}\n" in shown and "sésame" not in shown

    file.write_bytes(text.encode("utf-16"))
    refused = cli.run("-c", "0")
    assert refused.returncode == 2 and "is not UTF-8" in refused.stderr


def test_a_file_without_the_table_is_not_even_parsed(cli):
    cli.write("[project\ndependencies = ['rankrun']\n# [tool.rankrun]\n[tool.ruff]", "pyproject.toml")
    result = cli.run("-X", "importtime", "-m", "rankrun", "-c", "0", command=[sys.executable]).ok()
    assert "rankrun._cli.settings" in result.stderr and "toml" not in result.stderr


def test_a_command_that_was_passed_on_needs_no_parser(cli):
    cli.write("[tool.rankrun]\nn = 2", "pyproject.toml")
    for name in ("tomllib", "tomli"):
        cli.write("raise ImportError", f"bare/{name}.py")
    env = {"PYTHONPATH": str(cli.folder / "bare")}
    cli.run("submit", "--no-settings", "--dry-run", "-c", "0", env=env).ok()
    assert "this Python needs tomli" in cli.run("-c", "0", env=env).stderr
