"""Says what is wrong with the GPUs and links that were tried, and what to do about it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high
from typing import NamedTuple

from rankrun._cli.doctor.rounds import NO_IB, NO_P2P, Examination, Pair, Tried, is_inside
from rankrun._cli.doctor.trials import Endpoint

NETWORK_CURE = (
    "Open the firewall between the nodes, or name the interface with --env GLOO_SOCKET_IFNAME=NAME."
)
_NCCL_CURE = (
    "Check the firewall and the network cards, or name the interface with --env NCCL_SOCKET_IFNAME=NAME."
)
_GPU_CURE = "Look at nvidia-smi and dmesg there, or leave a GPU out, as in --hosts NODE:gpus=0+2."
_SLOW_BUS_CURE = "See nvidia-smi topo -m and nvidia-smi nvlink -s there, and look for other jobs."
_SLOW_NETWORK_CURE = "Check the cable and the port's speed, and look for other traffic."
_WITHOUT = {
    NO_P2P: f"NCCL works only without peer-to-peer. Give jobs --env {NO_P2P}=1, which is slower, "
    "until the machine is mended: the usual cause is PCIe's ACS or the IOMMU.",
    NO_IB: f"NCCL works only without InfiniBand or RoCE. Give jobs --env {NO_IB}=1, which is slower, "
    "or check the ports with ibstat and choose sound ones with NCCL_IB_HCA.",
}


class Problem(NamedTuple):
    subject: str  # a node, a GPU or a link. Those with the same text are listed together
    text: str
    detail: str = ""  # an error's own words
    hosts: Sequence[str] = ()


def rate(speed: float) -> str:
    unit, name = (1e9, "GB/s") if speed >= 1e9 else (1e6, "MB/s")
    return f"{speed / unit:.{speed < 10 * unit:d}f} {name}"


def name_of(end: Endpoint, hosts: Sequence[str]) -> str:
    return hosts[end.node] + ("" if end.gpu is None else f" GPU {end.gpu}")


def problems_of(exam: Examination, hosts: Sequence[str]) -> Iterator[Problem]:
    for gpu, tried in exam.alone.items():
        if tried.error:
            text = f"it fails even alone. {_GPU_CURE}"
            yield Problem(name_of(gpu, hosts), text, tried.error, [hosts[gpu.node]])
    yield from _of_links(exam, hosts)
    for ends, tried in exam.together.items():
        if tried.error:
            members = list(dict.fromkeys(hosts[end.node] for end in ends))
            cure = NETWORK_CURE if ends[0].gpu is None else "Run a job with --env NCCL_DEBUG=INFO to see why."
            text = f"all_reduce fails on all together. {_WITHOUT.get(tried.switch, cure)}"
            yield from (Problem(host, text, tried.error, [host]) for host in members)


def _of_links(exam: Examination, hosts: Sequence[str]) -> Iterator[Problem]:
    slow = exam.slow()
    faults: dict[tuple[bool, bool, str], list[Pair]] = defaultdict(list)
    for pair, tried in exam.links.items():
        if tried.error or pair in slow:
            fault = "slow" if pair in slow else tried.switch or "broken"
            faults[is_inside(pair), pair[0].gpu is None, fault].append(pair)
    for (inside, gloo, fault), bad in faults.items():
        like = [pair for pair in exam.links if (is_inside(pair), pair[0].gpu is None) == (inside, gloo)]
        for subject, pairs, whole in _culprits(bad, like, hosts):
            tried = exam.links[pairs[0]]
            if fault == "slow":
                speed = median_high(exam.links[pair].speed or 0 for pair in pairs)
                subject += f" ({rate(speed)}, against {rate(slow[pairs[0]])})"
            involved = {hosts[end.node] for end in pairs[0]}
            if whole:
                involved = involved.intersection(*({hosts[end.node] for end in pair} for pair in pairs))
            yield Problem(subject, _advice(fault, pairs[0], whole), _detail(tried), sorted(involved))


def _culprits(
    bad: list[Pair], like: list[Pair], hosts: Sequence[str]
) -> Iterator[tuple[str, list[Pair], bool]]:
    """Names each node, and then each GPU, whose links are all bad, and then the links that remain."""
    left = dict.fromkeys(bad)
    levels: list[Callable[[Endpoint], Endpoint]] = [lambda end: Endpoint(end.node, None), lambda end: end]
    for level in levels:
        total = Counter(part for pair in like for part in {*map(level, pair)})
        own: dict[Endpoint, list[Pair]] = defaultdict(list)
        for pair in bad:
            for part in dict.fromkeys(map(level, pair)):
                own[part].append(pair)
        whole = [part for part in own if len(own[part]) == total[part] > 1 and left.keys() & own[part]]
        for part in sorted(whole, key=lambda end: (end.node, end.gpu or 0)):
            yield name_of(part, hosts), own[part], True
            for pair in own[part]:
                left.pop(pair, None)
    for one, other in left:
        far = f"GPU {other.gpu}" if one.node == other.node else name_of(other, hosts)
        yield f"{name_of(one, hosts)} to {far}", [(one, other)], False


def _advice(fault: str, pair: Pair, whole: bool) -> str:
    inside = is_inside(pair)
    what = f"its links {'within the node' if inside else 'to other nodes'}" if whole else "the link"
    if fault in _WITHOUT:
        return f"on {what}, " * whole + _WITHOUT[fault]
    if fault == "slow":
        cure = _SLOW_BUS_CURE if inside else _SLOW_NETWORK_CURE
    else:
        cure = _GPU_CURE if inside else NETWORK_CURE if pair[0].gpu is None else _NCCL_CURE
    return f"{what} {'are' if whole else 'is'} {fault}. {cure}"


def _detail(tried: Tried) -> str:
    return f"Without that variable: {tried.error}" if tried.switch else tried.error
