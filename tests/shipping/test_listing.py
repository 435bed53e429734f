"""Which files are a project."""

import json
import os
import stat

import pytest
from support.projects import git, make, sparse

from rankrun._base.errors import UsageError
from rankrun._shipping import listing
from rankrun._shipping.credentials import is_credential
from rankrun._shipping.project import Project, Wishes
from rankrun._shipping.root import project_root

HEAD = "-----BEGIN OPENSSH PRIVATE KEY-----"
KEY = f"{HEAD}\n{'A' * 64}\n"


def manifest(root, cwd="", **wishes):
    return Project(str(root)).manifest(Wishes(str(root / cwd), **wishes))


def files(root, cwd="", **wishes):
    return {entry.path for entry in manifest(root, cwd, **wishes).entries if entry.version != "/"}


def test_git_says_which_files(tmp_path):
    names = [
        "train.py",
        "logging.py",
        "gone.py",
        "new é 'x'\n.py",
        "a.log",
        "data/x",
        "env/pyvenv.cfg",
        "env/m.py",
    ]
    root = make(
        tmp_path, {".gitignore": "log*\n*.log\ndata/\n", **dict.fromkeys(names, "")}, tracked=names[:3]
    )
    (root / "gone.py").unlink()
    os.mkfifo(root / "pipe")
    make(root / "vendor", {"lib.py": "", "built.o": "", ".gitignore": "*.o"}, tracked=["lib.py"])
    assert files(root) == {".gitignore", *names[:2], names[3], "vendor/lib.py", "vendor/.gitignore"}
    found = manifest(root)
    assert (found.left_out, found.environments) == (["a.log", "data/", "pipe", "vendor/built.o"], ["env"])
    assert files(root, also=["data", "a.log"]) - files(root) == {"data/x", "a.log"}


def test_outside_git_environments_and_caches_stay(tmp_path):
    left = ["v/pyvenv.cfg", "v/m.py", "c/conda-meta/x", ".mypy_cache/CACHEDIR.TAG", "p/__pycache__/m.pyc"]
    root = make(tmp_path, dict.fromkeys([*left, "node_modules/x", ".rankrun-1/agent.sh", "p/m.py"], ""))
    assert files(root) == {"p/m.py"}


def test_a_home_keeps_its_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = make(tmp_path, dict.fromkeys(["train.py", ".bash_history", ".config/gh/hosts.yml", "a/.flag"], ""))
    assert (files(root), manifest(root).credentials) == ({"train.py", "a/.flag"}, [])


def test_folders_to_write_into_come_empty_unless_they_could_pass_for_a_checkpoint(tmp_path):
    names = ["out/old", "runs/.keep", "runs/step-9/model"]
    root = make(tmp_path, {".gitignore": "out\nstep-*", **dict.fromkeys(names, "")}, tracked=["runs/.keep"])
    (root / "runs/empty").mkdir()
    assert {entry.path for entry in manifest(root).entries if entry.version == "/"} == {
        "out",
        "runs",
        "runs/empty",
    }


def test_an_environment_is_no_part_of_the_project_and_its_metadata_is(tmp_path):
    names = ["v/pyvenv.cfg", "v/bin/tool", "v/bin/activate", "src/m.py", "src/m.egg-info/PKG-INFO"]
    root = make(tmp_path, {".gitignore": "v\n*.egg-info", **dict.fromkeys(names, "")}, tracked=[])
    wishes = {"script": "v/bin/tool", "envfile": "v/bin/activate"}
    assert (files(root, **wishes), manifest(root, **wishes).environments) == (
        {".gitignore", *names[3:]},
        ["v"],
    )


def test_a_script_in_an_ignored_folder_brings_its_neighbours(tmp_path):
    root = make(tmp_path, {".gitignore": "try", "try/a.py": "", "try/b.py": "", "try/.env": ""}, tracked=[])
    assert files(root, script="try/a.py") == files(root, "try") == {".gitignore", "try/a.py", "try/b.py"}


def test_untracked_credentials_are_held_back_and_named(tmp_path):
    texts = {".gitignore": ".env\n", ".env": "", "deploy": KEY, "conf/secrets.yaml": "", "test.pem": KEY}
    root = make(tmp_path, texts, tracked=["test.pem"])
    texts |= {"account.json": json.dumps({"key": KEY}), "parse.py": f"HEAD = {HEAD!r}"}
    make(root, texts)
    for name in texts:
        os.utime(root / name, (1, 1))  # so that the second look trusts the first
    assert files(root, also=["deploy"], envfile=".env") == {
        ".gitignore",
        "test.pem",
        "parse.py",
        "deploy",
        ".env",
    }
    assert files(root) == {".gitignore", "test.pem", "parse.py"}
    assert manifest(root).credentials == [".env", "account.json", "conf/secrets.yaml", "deploy"]


def test_the_names_of_credentials():
    secret = (
        ".env a/.env.local prod.env .netrc id_ed25519 tls.key .aws/config client_secret.json hf_token.txt"
    )
    secret += " secrets/hf client_secret_12.json .env_local .wandb_key secrets.sh prod.tfvars"
    plain = ".env.example env.py tokenizer.json tokens.txt id_rsa.pub secrets.py keys.json special_token.json"
    plain += " secrets/store.py"
    assert [name for name in f"{secret} {plain}".split() if is_credential(name)] == secret.split()


def test_past_a_gigabyte_the_largest_folders_are_named_unread(tmp_path):
    root = make(tmp_path, {"train.py": "x"})
    sparse(root / "data/a", 30 * 10**9)
    sparse(root / "ckpt/a", 2 * 10**8)
    with pytest.raises(
        UsageError, match=r"over 1 GB.*data/ \(30 GB\), ckpt/ \(200 MB\), train.py.*--ship never"
    ):
        manifest(root)
    assert "data/a" in listing.list_project(str(root), str(root), also=["data"]).files
    assert "data/a" in listing.list_project(str(root), str(root), outputs=["data/a"]).files


def test_past_the_count_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_FILES", 5)
    root = make(tmp_path, {f"images/{number}": "" for number in range(9)})
    with pytest.raises(UsageError, match=r"over 5 files.*so far are images/ \(6 files\)"):
        manifest(root)


def test_a_link_means_the_same_anywhere_and_ship_also_follows_it(tmp_path):
    root = make(tmp_path / "p", {"a/x": ""})
    make(tmp_path / "lib", {"m.py": ""})
    for name, target in {"near": "x", "inside": root / "a/x", "out": "../../lib"}.items():
        (root / "a" / name).symlink_to(target)
    links = {entry.path: entry.version for entry in manifest(root).entries if entry.version.startswith("->")}
    assert links == {"a/near": "->x", "a/inside": "->x", "a/out": f"->{tmp_path}/lib"}
    followed = listing.list_project(str(root), str(root), also=["a/out"]).files
    assert stat.S_ISDIR(followed["a/out"].st_mode) and "a/out/m.py" in followed


@pytest.mark.parametrize(("path", "words"), [("none", "no such file"), ("..", "outside the project")])
def test_a_bad_ship_also(tmp_path, path, words):
    with pytest.raises(UsageError, match=words):
        manifest(make(tmp_path / "p", {}), also=[path])


def test_without_git_s_answer_nothing_is_shipped(tmp_path, monkeypatch):
    root = make(tmp_path, {".gitignore": "private", "private": ""}, tracked=[])
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(UsageError, match="only git can say"):
        manifest(root)


def test_the_root_is_the_work_tree_or_the_package_and_never_a_home_above(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make(
        tmp_path,
        dict.fromkeys(["repo/lib/pyproject.toml", "pkg/setup.py", "pkg/a/x", "loose/a/x"], ""),
        tracked=[],
    )
    git(tmp_path / "repo", "init", "-q")
    roots = [project_root(str(tmp_path / folder)) for folder in ("repo/lib", "pkg/a", "loose/a", "")]
    assert roots == [str(tmp_path / folder) for folder in ("repo", "pkg", "loose/a", "")]
