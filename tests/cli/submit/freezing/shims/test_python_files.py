"""A job runs the Python that was submitted, by the real paths, whatever has become of the files."""

import json
import shutil
import sys

import pytest

TRAIN = """
    import importlib.util, inspect, json, multiprocessing, os, pathlib, pickle, pkgutil, runpy
    import subprocess, sys, tarfile
    import edited, deleted, gone.inner, spaced.part, hidden, installed

    def word():
        return "old " + edited.WORD

    if __name__ == "__main__":
        here = pathlib.Path(__file__).parent
        spec = importlib.util.spec_from_file_location("by_path", here / "by_path.py")
        spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(word)
        child = subprocess.run([sys.executable, "child.py", "x"], capture_output=True, text=True)
        seen = [one.WORD for one in (edited, deleted, gone.inner, spaced.part, hidden, installed, by_path)]
        seen += [spawned, child.stdout + child.stderr, runpy.run_path("by_path.py")["WORD"]]
        seen += [inspect.getsource(word), (here / "conf/a.yaml").read_text(), open("gone.toml").read()]
        seen += [pkgutil.get_data("gone", "inner.py").decode(), os.path.getsize("conf/a.yaml")]
        seen += [open("conf/a.yaml").name, open("data/set.json").read(), edited.__file__]
        with tarfile.open("code.tar", "w") as archive:
            archive.add("conf")
        assert tarfile.open("code.tar").extractfile("conf/a.yaml").read() == b"old"
        patch = type(open).__call__  # torch.compile steps into it, and imports its module by name
        assert vars(importlib.import_module(patch.__module__)) is patch.__globals__
        assert pickle.loads(pickle.dumps(open)) is open and type("Holder", (), {"stat": os.stat})().stat(".")
        (here / "out.json").write_text(json.dumps(seen))
"""
MODULES = "edited deleted gone/inner spaced/part hidden by_path src/installed"


@pytest.mark.parametrize("start", [[], pytest.param(["--cold"], marks=pytest.mark.slow)])
def test_every_way_to_read_code_gets_the_submitted_version(cli, queue, project, start):
    child = "import sys, edited; print('old', edited.WORD, __name__, __spec__, sys.argv, sys.path[0])"
    modules = {f"{name}.py": "WORD = 'old'" for name in MODULES.split()}
    configs = {"conf/a.yaml": "old", "gone.toml": "old", "data/set.json": "old"}
    project(
        {
            "train.py": TRAIN,
            "child.py": child,
            "gone/__init__.py": "",
            ".gitignore": "data",
            **modules,
            **configs,
        }
    )
    job = queue.submit(*start, "--log-dir=logs", cli.folder / "train.py")

    project(dict.fromkeys(modules, "WORD = 'new'") | dict.fromkeys(configs, "newer"))
    project({"train.py": "half an edit (", "child.py": "print('new')", "hidden/__init__.py": "WORD = 'new'"})
    check = ["-c", "import edited; print(edited.WORD)"]
    assert cli.python(*check).ok().stdout == "new\n"  # which leaves its bytecode
    for name in ("deleted.py", "gone.toml"):
        (cli.folder / name).unlink()
    for name in ("gone", "spaced"):
        shutil.rmtree(cli.folder / name)
    # As an editable install does.
    project({"site/sitecustomize.py": f"import sys; sys.path.append({str(cli.folder / 'src')!r})"})
    result = queue.run(job, env={"PYTHONPATH": str(cli.folder / "site")}).ok()

    assert json.loads((cli.folder / "out.json").read_text()) == [
        *["old"] * 7,
        "old old",
        f"old old __main__ None ['child.py', 'x'] {cli.folder}\n",
        "old",
        'def word():\n    return "old " + edited.WORD\n',
        *("old", "old", "WORD = 'old'", 3, "conf/a.yaml", "newer", str(cli.folder / "edited.py")),
    ]
    assert result.stderr.count("conf/a.yaml has changed since submit") == 1
    assert cli.python(*check).ok().stdout == "new\n"


def test_a_module_runs_warm_and_its_traceback_has_the_submitted_lines(cli, queue, project):
    project(
        {"app/__init__.py": "", "app/__main__.py": "open(__file__); import psutil\nopen('absent')  # old"}
    )
    job = queue.submit("-n", 2, "--log-dir=logs", "-m", "app")
    project({"app/__main__.py": "pass\npass  # new"})
    assert queue.run(job).returncode == 1
    report = cli.report()
    assert "psutil" in report["start"]["preloaded"]
    lines = report["causes"][0]["traceback"].splitlines()
    assert f"{cli.folder}/app/__main__.py" in lines[1] and lines[2].endswith("# old")
    assert sys.version_info < (3, 11) or "python_files" not in "".join(lines)
