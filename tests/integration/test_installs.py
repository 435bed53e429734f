"""rankrun as a newcomer gets it: no torch, no checkout, no root, and a path with a space and an accent."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.running import ROOT, Runner

pytestmark = pytest.mark.timeout(600)

NOBODY = 65534
AS_A_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def python_for_a_user():
    """Root's own interpreter may lie in root's home."""
    check = "import sys, venv; sys.exit(sys.version_info < (3, 10))"
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        try:
            if subprocess.run([python, "-c", check], cwd="/", timeout=60, **AS_A_USER).returncode == 0:
                return python
        except OSError:
            continue
    pytest.skip("there is no Python 3.10 or later that an ordinary user can run")


class Install:
    def __init__(self, home):
        self.home, self.bin = home, home / "my env/bin"

    def pip(self, *words):
        argv = [*PIP, "--python", self.bin / "python", *words]
        return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, timeout=500).stdout

    def run(self, command, *words, files=()):
        """In a new folder, with only a login's variables."""
        folder = tempfile.mkdtemp(prefix="work é ", dir=self.home)
        os.chmod(folder, 0o777)
        env = {name: None for name in os.environ if not name.startswith("LEAK_CHECK")}
        env |= {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        with Runner(folder) as cli:
            for name, source in dict(files).items():
                cli.write(source, name)
            return cli.run(*words, command=[self.bin / command], env=env, **AS_A_USER)


@pytest.fixture(scope="module", params=["wheel", "git"])
def install(request):
    with tempfile.TemporaryDirectory(prefix="home of Zoë ") as name:
        install = Install(Path(name))
        if AS_A_USER:
            os.chown(name, NOBODY, NOBODY)
        venv = [python_for_a_user(), "-m", "venv", "--without-pip", install.bin.parent]
        subprocess.run(venv, check=True, timeout=100)
        if request.param == "wheel":
            subprocess.run([*PIP, "wheel", "-q", "--no-deps", "-w", name, ROOT], check=True, timeout=500)
            install.pip("install", *install.home.glob("*.whl"))
        else:
            install.pip("install", f"git+{ROOT.as_uri()}")
        install.packages = {entry["name"] for entry in json.loads(install.pip("list", "--format=json"))}
        install.pip("install", "pytest")
        yield install


def test_only_cloudpickle_comes_along(install):
    assert install.packages == {"rankrun", "cloudpickle"}
    assert list(install.home.glob("my env/lib/*/site-packages/rankrun/py.typed"))


@pytest.mark.parametrize("start", ["--preload=json", "--cold"])
def test_the_command(install, start):
    script = "import os, rankrun; print(rankrun.current().rank, os.getuid() > 0, 'Zoë' in rankrun.__file__)"
    result = install.run("rankrun", "-n", 2, start, "é.py", files={"é.py": script}).ok()
    assert (result.lines, result.stderr) == (["0 True True", "1 True True"], "")


def test_a_failure(install):
    result = install.run("python", "-m", "rankrun", "-n", 2, "é.py", files={"é.py": "1 / 0"})
    assert result.returncode == 1 and 'File "é.py", line 1' in result.stderr, result
    assert "site-packages" not in result.stderr and f"Logs: {install.home}/" in result.stderr, result


def test_the_launcher(install):
    code = "import rankrun; print(rankrun.Launcher(3).run(lambda: rankrun.current().rank))"
    assert install.run("python", "-c", code).ok().stdout == "[0, 1, 2]\n"


def test_the_plugin(install):
    tests = """
        import pytest

        @pytest.mark.ranks(2)
        def test_good(rank, world_size):
            assert rank < world_size == 2

        @pytest.mark.ranks(2)
        def test_bad(rank):
            assert rank == 0
    """
    result = install.run("pytest", "-q", files={"test_it.py": tests})
    assert "1 failed, 1 passed" in result.stdout and "assert 1 == 0" in result.stdout, result
