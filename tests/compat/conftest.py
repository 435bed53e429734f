import json
import shutil
import sys
from pathlib import Path

import pytest
from support.running import Runner

PROGRAMS = Path(__file__).with_name("programs")


def _copy(folder, *names):
    for name in names:
        shutil.copy(PROGRAMS / name, folder)


@pytest.fixture
def programs(tmp_path):
    """Copies these files of programs/ to the test's folder."""
    return lambda *names: _copy(tmp_path, *names)


@pytest.fixture
def kaldi(tmp_path):
    """The test's folder gets utils/run.pl, slurm.pl and queue.pl."""
    (tmp_path / "utils").mkdir()
    for name in ("run.pl", "slurm.pl", "queue.pl"):
        script = tmp_path / "utils" / name
        script.write_text(f"#!{sys.executable}\n{(PROGRAMS / 'kaldi.py').read_text()}")
        script.chmod(0o755)


@pytest.fixture(scope="session")
def run_suite(tmp_path_factory):
    """Runs a unittest module of programs/ in one process, so that its tests share the imports."""

    def run(module):
        folder = tmp_path_factory.mktemp(module)
        _copy(folder, "outcomes.py", f"{module}.py")
        with Runner(folder) as runner:
            done = runner.python("outcomes.py", module, timeout=170).ok()
        return json.loads((folder / "outcomes.json").read_text()), done

    return run
