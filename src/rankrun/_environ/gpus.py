"""Which GPUs a process can see, found without loading a driver: a started CUDA does not survive a fork."""

import os
from collections.abc import Mapping

# What Slurm and the container runtimes write for "no GPU".
_NO_DEVICE = ("", "nodevfiles", "none", "void")


def visible_gpus(env: Mapping[str, str], root: str = "/") -> list[str]:
    """The ids, as CUDA_VISIBLE_DEVICES would hold them, of the GPUs that a process with `env` can see."""
    names = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
    if os.path.exists(os.path.join(root, "dev/kfd")):
        names.reverse()  # ROCm reads both, and prefers its own.
    for name in names:
        if name in env:
            return _listed(env[name])
    # The two variables above count from 0 within what this one, a cgroup or a container lets through.
    if "ROCR_VISIBLE_DEVICES" in env:
        count = len(_listed(env["ROCR_VISIBLE_DEVICES"]))
    else:
        count = _count_nvidia(root) or _count_amd(root)
    return [str(index) for index in range(count)]


def _listed(text: str) -> list[str]:
    ids = []
    for word in text.split(","):
        word = word.strip()
        if word.startswith("-") or word.lower() in _NO_DEVICE:
            break  # CUDA hides every device after an invalid one.
        ids.append(word)
    return ids


def _count_nvidia(root: str) -> int:
    dev = os.path.join(root, "dev")
    cards = [name for name in _entries(dev) if name.startswith("nvidia") and name[6:].isdigit()]
    return sum(_usable(os.path.join(dev, name)) for name in cards)


def _count_amd(root: str) -> int:
    if not _usable(os.path.join(root, "dev/kfd")):
        return 0
    nodes = os.path.join(root, "sys/class/kfd/kfd/topology/nodes")
    count = 0
    for node in _entries(nodes):
        try:
            with open(os.path.join(nodes, node, "properties"), encoding="latin-1") as file:
                facts = dict(line.strip().partition(" ")[::2] for line in file)
        except OSError:
            continue  # A card that the cgroup hides cannot be read.
        if facts.get("simd_count", "0") != "0":  # Processors are listed too.
            count += _usable(os.path.join(root, f"dev/dri/renderD{facts.get('drm_render_minor')}"))
    return count


def _usable(path: str) -> bool:
    # access() obeys the device cgroup, and unlike open() does not wake the card.
    return os.access(path, os.R_OK | os.W_OK)


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
