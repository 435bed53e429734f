"""Reads the grammar of `--hosts`, which hostfiles share, and works out how many ranks each host gets."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._base.text import shorten
from rankrun._environ import hostlist
from rankrun._model.plan import MAX_RANKS

_FORMS = "HOST, HOST:4, HOST:gpus=0+2 or NAME[1-8]:2"
# Nothing that a shell gives meaning to, and no leading dash, which ssh would take for an option.
_NAME = re.compile(r"(?:\w[\w.@-]*@)?(?!\d+$)\w[\w.-]*", re.ASCII)
_IPV6 = re.compile(
    r"(?P<user>\w[\w.-]*@)?(?:\[(?P<enclosed>[^\]]*:[^\]]*)\](?::(?P<share>.*))?|(?P<bare>[^:]*:[^:]*:.*))",
    re.ASCII | re.DOTALL,
)


class Host(NamedTuple):
    """Stands for one mention of a host or, after `place`, for one node."""

    name: str
    slots: int | None = None  # how many ranks it is to run; None for a bare mention, which does not say
    gpus: tuple[int, ...] = ()  # one for each slot, when the user chose them


def parse_hosts(text: str | Sequence[str]) -> list[Host]:
    """Returns each mention in `a,b:4,n[1-8]:2,c:gpus=0+2`, or in a sequence of such texts."""
    texts = [text] if isinstance(text, str) else text
    if not isinstance(texts, Sequence) or not all(isinstance(part, str) for part in texts):
        raise UsageError(f"Hosts must be a string or a list of strings, not {shorten(repr(text))}.")
    try:
        hosts = mentions(",".join(texts))
    except UsageError as error:
        raise UsageError(f"--hosts: {error} Expected {_FORMS}, with commas between.") from None
    if not hosts:
        raise UsageError(f"--hosts names no host. Expected {_FORMS}, with commas between.")
    return hosts


def mentions(text: str, room: int = hostlist.MAX_HOSTS) -> list[Host]:
    """Returns the hosts in `text`, `room` at most. The caller adds to an error where the text came from."""
    items = [_split(item) for item in hostlist.split(text)]
    if sum(1 if ":" in pattern else hostlist.count(pattern) for pattern, _ in items) > room:
        raise UsageError(f"There are more than {hostlist.MAX_HOSTS:,} hosts, which is the limit.")
    hosts = []
    for pattern, share in items:
        slots, gpus = (None, ()) if share is None else parse_share(share)
        hosts += [Host(name, slots, gpus) for name in _names(pattern)]
    return hosts


def parse_share(text: str) -> tuple[int, tuple[int, ...]]:
    """Returns the slots and GPUs in `4` or `gpus=0+2`."""
    key, _, listed = text.partition("=")
    if key.lower() != "gpus":
        slots = whole_number(text)
        if not slots or slots > MAX_RANKS:
            raise UsageError(f"{shorten(text)!r} is not a count of ranks from 1 to {MAX_RANKS:,}.")
        return slots, ()
    words = listed.split("+")
    gpus = tuple(gpu for word in words if (gpu := whole_number(word)) is not None)
    if len(set(gpus)) != len(words):
        raise UsageError(f"{shorten(text)!r} is not a list of different GPU numbers joined by +.")
    return len(gpus), gpus


def _split(item: str) -> tuple[str, str | None]:
    """Splits an item into its name pattern and what follows the colon. An IPv6 address has colons too."""
    if match := _IPV6.fullmatch(item):
        import ipaddress  # Rarely needed, and slow to import.

        address = match["enclosed"] or match["bare"]
        try:
            valid = ipaddress.IPv6Address(address) and re.fullmatch(r"[\w:.%-]+", address, re.ASCII)
        except ValueError:
            valid = None
        if not valid:
            raise UsageError(f"{shorten(item)!r} has too many colons, and is not an IPv6 address.")
        return (match["user"] or "") + address, match["share"]
    pattern, colon, share = item.partition(":")
    return pattern, share if colon else None


def _names(pattern: str) -> list[str]:
    if ":" in pattern:
        return [pattern]
    names = hostlist.expand(pattern) or [""]
    # The names of one pattern differ only in their digits.
    if not _NAME.fullmatch(names[0]):
        raise UsageError(
            f"{shorten(names[0])!r} is not a host name, which has letters, digits, dots and dashes, "
            "and does not start with a dash."
        )
    return names


def place(hosts: Sequence[Host], n: int | None, per_node: int | None) -> list[Host]:
    """Returns a Host for each node that gets ranks, in order of first mention, with `slots` filled in.

    A bare mention is one rank, or its node gets `per_node`. Where no mention is bare, `per_node` takes that
    many of every node's slots. `n` fills the mentions in order; the bare ones share what is left over.
    """
    for option, value in (("-n", n), ("--nproc-per-node", per_node)):
        if value is not None and value < 1:
            raise UsageError(f"{option} must be at least 1, not {value}.")
    if not hosts:
        raise UsageError(f"No host is named. Give --hosts some, as {_FORMS}.")
    if per_node is not None:
        hosts = _with_per_node(hosts, per_node)
    counts = [host.slots or 1 for host in hosts]
    if n is not None:
        counts = _fit(counts, [index for index, host in enumerate(hosts) if host.slots is None], n)
    used = zip(hosts, counts, strict=True)
    return _merge([Host(host.name, count, host.gpus[:count]) for host, count in used if count])


def _with_per_node(hosts: Sequence[Host], per_node: int) -> list[Host]:
    nodes = _merge(hosts)
    if any(node.slots is None for node in nodes):
        return [node._replace(slots=node.slots or per_node) for node in nodes]
    for node in nodes:
        if per_node > (node.slots or 0):
            raise UsageError(
                f"--nproc-per-node {per_node} is more than the {node.slots} given for {node.name}. "
                "Lower it, or raise that host's count."
            )
    return [node._replace(slots=per_node) for node in nodes]


def _fit(counts: list[int], bare: list[int], n: int) -> list[int]:
    """Makes the counts add up to `n`, by cutting the last or by raising those whose index is in `bare`."""
    if n > sum(counts):
        if not bare:
            raise UsageError(
                f"-n {n} is more than the {sum(counts)} ranks that the hosts have room for. Lower -n, "
                "add hosts, or give each more room (HOST:N, slots=N or --nproc-per-node)."
            )
        each, more = divmod(n - sum(counts), len(bare))
        extra = {index: each + (turn < more) for turn, index in enumerate(bare)}
        return [count + extra.get(index, 0) for index, count in enumerate(counts)]
    taken = []
    for count in counts:
        taken.append(min(count, n))
        n -= taken[-1]
    return taken


def _merge(hosts: Sequence[Host]) -> list[Host]:
    """Joins the mentions of each node into one Host, which stays bare only if every mention is."""
    groups: dict[tuple[str, str], list[Host]] = {}
    for host in hosts:
        user, _, machine = host.name.rpartition("@")
        groups.setdefault((user, machine.lower()), []).append(host)
    nodes = []
    for group in groups.values():
        name, slots = group[0].name, sum(host.slots or 1 for host in group)
        gpus = tuple(gpu for host in group for gpu in host.gpus)
        if gpus and len(set(gpus)) != slots:
            raise UsageError(
                f"{name} is named several times, and its ranks do not each get a GPU of their own. "
                f"Name it once, as {name}:gpus=0+1."
            )
        nodes.append(Host(name, slots if any(host.slots for host in group) else None, gpus))
    return nodes
