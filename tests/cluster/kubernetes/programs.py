"""Fetches Kubernetes from conda-forge and its container runtime from Debian, and installs neither."""

import fcntl
import shutil
import subprocess
from pathlib import Path

from cluster import needs

FOLDER = Path(__file__).resolve().parents[3] / ".venv-kube"
CONDA, DEBIAN = FOLDER / "conda", FOLDER / "debs"
PATH = f"{CONDA}/bin:{DEBIAN}/usr/bin:{DEBIAN}/usr/sbin"

_DONE = FOLDER / "has-programs"
_FROM_CONDA = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
_FROM_DEBIAN = ["containerd", "runc", "containernetworking-plugins"]


def missing() -> str | None:
    """Why Kubernetes cannot run here, or None if it can."""
    tools = ["openssl", *([] if _DONE.exists() else ["micromamba", "apt-get"])]
    absent = [name for name in tools if not shutil.which(name)]
    return needs.missing() or (f"the test Kubernetes needs {', '.join(absent)}" if absent else None)


def install() -> None:
    DEBIAN.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _DONE.exists():
            return
        _run("micromamba", "create", "-y", "-q", "-p", CONDA, "-c", "conda-forge", *_FROM_CONDA)
        if subprocess.run(["apt-cache", "show", *_FROM_DEBIAN], capture_output=True).returncode:
            _run("apt-get", "update", "-qq")
        _run("apt-get", "download", "-qq", *_FROM_DEBIAN)
        for package in DEBIAN.glob("*.deb"):
            _run("dpkg-deb", "--extract", package, ".")
        _DONE.touch()


def _run(*argv: str | Path) -> None:
    subprocess.run(argv, cwd=DEBIAN, stdin=subprocess.DEVNULL, check=True, timeout=900)
