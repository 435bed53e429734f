"""Finds the processors near each GPU for --numa-binding, in /proc and /sys and without starting CUDA."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._environ.gpus import visible_gpus


class _Card(NamedTuple):
    uuid: str
    node: int


def processors(mode: str, env: Mapping[str, str], allowed: set[int], root: str = "/") -> list[set[int]]:
    """Gives, for each GPU that a process with `env` can see, those of the `allowed` that its rank gets."""
    try:
        machine = _Machine(root, allowed)
        nodes = machine.nodes_of(visible_gpus(env, root))
        shares = [
            machine.share(mode, node, nodes[:index].count(node), nodes.count(node))
            for index, node in enumerate(nodes)
        ]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"--numa-binding cannot read this machine's layout ({error}). Leave it out."
        ) from None
    if not all(shares):
        raise UsageError(
            f"--numa-binding {mode} leaves GPU {shares.index(set())} no processor that this job may use. "
            "Allow the job more processors, or choose a wider mode."
        )
    return shares


class _Machine:
    def __init__(self, root: str, allowed: set[int]) -> None:
        self._root, self._allowed = root, allowed

    def nodes_of(self, gpus: list[str]) -> list[int]:
        cards, nodes = self._cards(), []
        for gpu in gpus:
            found = [card for index, card in enumerate(cards) if gpu == str(index) or _names(gpu, card)]
            if len(found) != 1:
                raise ValueError(f"no NVIDIA GPU is known as {gpu}")
            nodes.append(found[0].node)
        return nodes

    def share(self, mode: str, node: int, place: int, sharers: int) -> set[int]:
        """Gives the processors for the GPU at this place among the `sharers` of one NUMA node."""
        near = sorted(self._listed(f"sys/devices/system/node/node{node}/cpulist") & self._allowed)
        if mode == "node" or not near:
            return set(near)
        if mode == "socket":
            return {cpu for cpu in self._allowed if self._socket(cpu) == self._socket(near[0])}
        if mode == "exclusive":
            cores = _grouped((cpu, self._core(cpu)) for cpu in near)
            each, extra = divmod(len(cores), sharers)
            first = place * each + min(place, extra)
            return set().union(*cores[first : first + each + (place < extra)])
        complexes = sorted(_grouped((cpu, self._last_cache(cpu)) for cpu in near), key=len, reverse=True)
        return complexes[place % len(complexes)]

    def _cards(self) -> list[_Card]:
        """Lists the GPUs that can be opened, by PCI address, which is how CUDA counts equal cards."""
        folder, cards = os.path.join(self._root, "proc/driver/nvidia/gpus"), []
        for address in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            lines = self._read(f"proc/driver/nvidia/gpus/{address}/information").splitlines()
            facts = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
            if os.access(os.path.join(self._root, f"dev/nvidia{facts['Device Minor']}"), os.R_OK | os.W_OK):
                node = int(self._read(f"sys/bus/pci/devices/{address.lower()}/numa_node"))
                cards.append(_Card(facts.get("GPU UUID", ""), max(node, 0)))  # -1 where there is only one
        return cards

    def _socket(self, cpu: int) -> int:
        return int(self._read(f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"))

    def _core(self, cpu: int) -> int:
        return min(self._listed(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))

    def _last_cache(self, cpu: int) -> int:
        folder = f"sys/devices/system/cpu/cpu{cpu}/cache"
        names = [name for name in os.listdir(os.path.join(self._root, folder)) if name.startswith("index")]
        last = max(names, key=lambda name: int(self._read(f"{folder}/{name}/level")))
        return min(self._listed(f"{folder}/{last}/shared_cpu_list"))

    def _listed(self, file: str) -> set[int]:
        ranges = (part.split("-") for part in self._read(file).strip().split(",") if part)
        return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}

    def _read(self, file: str) -> str:
        with open(os.path.join(self._root, file), encoding="latin-1") as opened:
            return opened.read()


def _names(gpu: str, card: _Card) -> bool:
    return gpu.startswith("GPU-") and card.uuid.startswith(gpu)


def _grouped(pairs: Iterable[tuple[int, int]]) -> list[set[int]]:
    """Groups the processors that have one key, in the order of the keys."""
    groups: dict[int, set[int]] = {}
    for cpu, key in pairs:
        groups.setdefault(key, set()).add(cpu)
    return [groups[key] for key in sorted(groups)]
