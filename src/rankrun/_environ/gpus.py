"""Finds which GPUs a process can see, without loading a driver: a started CUDA does not survive a fork."""

import os
from collections.abc import Mapping, Sequence

LISTS = _CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_WSL_TOOLS = ("usr/lib/wsl/lib/nvidia-smi", "usr/bin/nvidia-smi")  # the second is a container's
_wsl_counts: dict[str, int] = {}


def visible_gpus(env: Mapping[str, str], root: str = "/") -> list[str]:
    """Lists the GPUs that a process with `env` can see, by their ids in CUDA_VISIBLE_DEVICES.

    A list ends at the first card that the machine lacks. Where no card is found, the list is believed.
    """
    name = _list_in_force(env, root)
    if name and not _listed(env[name]):
        return []
    # The other two lists count from 0 within what this one, a cgroup or a container lets through.
    # Slurm sets it whoever made the cards, so beside another list it takes one of AMD's to count.
    if _ROCR in env and not _count_nvidia(root) and (not name or _count_amd(root)):
        cards = len(_within(_listed(env[_ROCR]), _count_amd(root)))
    else:
        cards = _count_nvidia(root) or _count_amd(root) or _count_wsl(root)
    return _within(_listed(env[name]), cards) if name else [str(index) for index in range(cards)]


def showing(ids: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with which a process that has `env` sees only these of its `visible_gpus`."""
    # Beside ROCm's own lists, torch takes no notice of CUDA's.
    return dict.fromkeys([_CUDA, _HIP] if _HIP in env or _ROCR in env else [_CUDA], ",".join(ids))


def narrowed(env: Mapping[str, str], chosen: Sequence[int], root: str = "/") -> dict[str, str]:
    """Does as `showing`, for the GPUs at these places among the visible ones. Raises LookupError."""
    ids = visible_gpus(env, root)
    name = _list_in_force(env, root) or (_ROCR if _ROCR in env else "")
    if not ids and not name:  # the device files may appear only when CUDA first starts
        return showing([str(index) for index in chosen], env)
    if max(chosen) >= len(ids):
        source = f" ({name}={env[name]})" if name else ""
        raise LookupError(
            f"gpus={'+'.join(map(str, chosen))} names GPU {max(chosen)}, and the job can see {len(ids)} "
            f"there{source}. The numbers count from 0 among those, so choose lower ones."
        )
    return showing([ids[index] for index in chosen], env)


def _list_in_force(env: Mapping[str, str], root: str) -> str:
    # ROCm reads both, and prefers its own.
    names = (_HIP, _CUDA) if os.path.exists(os.path.join(root, "dev/kfd")) else (_CUDA, _HIP)
    return next((name for name in names if name in env), "")


def _listed(text: str) -> list[str]:
    """Reads a list as CUDA does: leading digits count, an invalid entry ends it, a repeat empties it."""
    ids: list[str] = []
    for word in map(str.strip, text.split(",")):
        if not word.startswith(("GPU-", "MIG-")):
            word = word.removeprefix("+")
            digits = word.removesuffix(word.lstrip("0123456789"))
            if not digits:
                break
            word = digits.lstrip("0") or "0"
        if word in ids:
            return []
        ids.append(word)
    return ids


def _within(ids: list[str], cards: int) -> list[str]:
    numbers = {str(index) for index in range(cards)}
    beyond = (place for place, word in enumerate(ids) if word.isdigit() and word not in numbers)
    return ids[: next(beyond, None)] if cards else ids


def _count_wsl(root: str) -> int:
    """Asks nvidia-smi, since WSL has one device file however many cards there are, and of whichever maker."""
    if root not in _wsl_counts and _usable(os.path.join(root, "dev/dxg")):
        import subprocess

        tools = (os.path.join(root, tool) for tool in _WSL_TOOLS)
        tool = next((tool for tool in tools if os.access(tool, os.X_OK)), None)
        listing = subprocess.run([tool, "-L"], capture_output=True, check=False).stdout if tool else b""
        _wsl_counts[root] = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    return _wsl_counts.get(root, 0)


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
