"""Has srun start each node's container itself, where Slurm has the pyxis plugin."""

import os
import re
import subprocess
from collections.abc import Mapping

from rankrun._base.errors import StartError
from rankrun._model.options import Options
from rankrun._transport.container.image import (
    RUNTIME_VARIABLE,
    VARIABLES,
    Image,
    chosen_runtime,
    image_of,
    job_paths,
    kept_outside,
)

CURE = (
    "If pyxis failed, check the image's name, that the nodes may pull it, and that they have the project's "
    f"folder, or else add --ship always. {RUNTIME_VARIABLE} can name another runtime."
)

# The first two divide its list of mounts, and it writes each path between double quotes in a script.
_UNSAFE = re.compile(r'[,:"$`]')
_HAS_GPUS = (
    "SLURM_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_JOB_GPUS",
)


def is_used(srun: str, options: Options) -> bool:
    """Raises UsageError."""
    if not options.image:
        return False
    image, (runtime, _) = image_of(options), chosen_runtime()
    if runtime:
        return runtime == "pyxis"
    if not (image.reference or image.is_squashfs or image.uri.startswith(("dockerd:", "podman:"))):
        return False
    try:
        said = subprocess.run([srun, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False  # the step itself will tell what is wrong with srun
    return b"--container-image" in said.stdout


def flags(options: Options) -> list[str]:
    """Raises StartError."""
    # It refuses a path that a node lacks. The usual state folder is in the home.
    paths = job_paths(options)[options.ship == "always" :]
    if os.path.isdir(state := os.path.join(os.environ.get("XDG_STATE_HOME", "-"), "rankrun")):
        paths.append(state)
    if unsafe := next(filter(_UNSAFE.search, paths), None):
        raise StartError(
            f"pyxis cannot mount {unsafe}, which has a comma, colon, quote or $ in its path. "
            f"Rename it, or name another runtime in {RUNTIME_VARIABLE}."
        )
    mounts = ",".join(f"{path}:{path}" for path in dict.fromkeys(["/tmp", *paths]))
    return [
        f"--container-image={_name(image_of(options))}",
        f"--container-mounts={mounts}",
        "--container-mount-home",
        "--container-workdir=/",
        "--no-container-entrypoint",
        *chosen_runtime()[1][1:],
    ]


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Gives srun's variables. Each that the image does not set itself reaches the container."""
    outside = set(kept_outside()) - {"PATH"}
    # Only NVIDIA's images ask for the driver themselves. Slurm limits "all" to the job's.
    driver = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    has_gpus = any(name in os.environ for name in _HAS_GPUS) and "ROCR_VISIBLE_DEVICES" not in os.environ
    passed = {name: value for name, value in env.items() if name not in outside}
    return (driver if has_gpus else {}) | passed | VARIABLES


def _name(image: Image) -> str:
    """Marks the registry, which Docker tells from an account by its dot or port."""
    first, slash, rest = image.reference.partition("/")
    if slash and (first == "localhost" or re.search("[.:]", first)):
        return f"{'registry-1.' * (first == 'docker.io')}{first}#{rest}"
    return image.path or image.uri or image.reference
