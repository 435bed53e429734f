"""An image for the real Apptainer, which `make test-all` installs, and the variables that lead to both."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from support.running import ROOT

APPTAINER = ROOT / ".venv-apptainer/bin/apptainer"
# An image borrows the machine's /usr. Root goes without privileges, which a CI machine may not have to give.
FLAGS = ["--userns", "--no-privs", "--bind", "/usr:/usr:ro"]
NAMED = {"RANKRUN_CONTAINER": shlex.join([str(APPTAINER), *FLAGS])}
SYSTEM_PYTHON = "/usr/bin/python3"


def require_apptainer():
    if not (APPTAINER.exists() and os.path.exists(SYSTEM_PYTHON)):
        reason = f"needs `make .venv-apptainer/bin/apptainer`, and {SYSTEM_PYTHON}"
        pytest.fail(reason, pytrace=False) if os.environ.get("CI") else pytest.skip(reason)


def make_image(folder: Path, path="/opt/image/bin:/usr/bin"):
    """Its python3 has no rankrun, and the module `of_the_image`."""
    for name in ("usr", "tmp", "proc", "sys", "dev", "var/tmp", "etc", "root", ".singularity.d/env"):
        (folder / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts"):
        (folder / "etc" / name).touch()
    variables = f"export PATH={path} LD_LIBRARY_PATH=/opt/image/lib\n"
    (folder / ".singularity.d/env/10-image.sh").write_text(variables)
    subprocess.run(
        [SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder / "opt/image"], check=True, timeout=60
    )
    (packages,) = folder.glob("opt/image/lib/python*/site-packages")
    (packages / "of_the_image.py").touch()
    # With the system's packages, an environment takes those of ~/.local too, as an image's Python does.
    settings = folder / "opt/image/pyvenv.cfg"
    settings.write_text(settings.read_text().replace("packages = false", "packages = true"))
    return folder
