"""Builds the one image, and the runc that mounts this machine's programs into it."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import psutil

from cluster.kubernetes import programs

IMAGE = "lab/base:1"

# The folder's own .pth files are not read, so an editable rankrun stays out of sight.
_LIBRARIES = str(Path(psutil.__file__).parents[1])
_MOUNTED = list(dict.fromkeys(["/usr", sys.base_prefix, _LIBRARIES]))
_ADJUST = f"""
import json, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
spec = json.load(open(path))
for key in ("resources", "cgroupsPath"):
    spec["linux"].pop(key, None)
spec["process"].pop("oomScoreAdj", None)
spec["mounts"] = [mount for mount in spec["mounts"] if mount.get("type") != "cgroup"] + [
    dict(destination=folder, source=folder, type="bind", options=["rbind", "ro"]) for folder in {_MOUNTED}
]
json.dump(spec, open(path, "w"))
"""
_RUNC = f"""#!/bin/sh
case " $* " in *" --bundle "*) {shlex.join([sys.executable, "-ISc", _ADJUST])} "$@";; esac
exec {programs.DEBIAN}/usr/sbin/runc --rootless=true "$@"
"""


def write(folder: Path) -> None:
    """Writes image.tar and runc."""
    root = folder / "root"
    for name in ("etc", "root", "tmp", "usr"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", root / "etc")
    venv.create(root / "opt/venv", symlinks=True)
    (next(root.glob("opt/venv/lib/*/site-packages")) / "libraries.pth").write_text(_LIBRARIES)
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.add(root, ".")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    config = {
        "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
        "os": "linux",
        "config": {"Cmd": ["/usr/bin/sleep", "infinity"], "Env": ["PATH=/opt/venv/bin:/usr/bin:/usr/sbin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "image.tar", "w") as image:
        for name in ("manifest.json", "config.json", "layer.tar"):
            image.add(folder / name, name)
    (folder / "runc").write_text(_RUNC)
    (folder / "runc").chmod(0o755)
