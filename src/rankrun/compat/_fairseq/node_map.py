"""Reads node_to_rank.json, with which forks of fairseq number their nodes and name the master."""

import json
import socket

from rankrun._base.errors import UsageError
from rankrun._base.text import shorten

NODE_MAP = "node_to_rank.json"


def read_node_map() -> list[str]:
    """Gives the hosts by their index; none if there is no such file in the working folder."""
    form = 'Write {"host1": 0, "host2": 1}, or remove the file.'
    try:
        with open(NODE_MAP, "rb") as file:
            indices = json.load(file)
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{NODE_MAP} cannot be read as JSON ({error}). {form}") from None
    if not isinstance(indices, dict) or not indices:
        raise UsageError(f"{NODE_MAP} holds {shorten(json.dumps(indices))}, which maps no host. {form}")
    hosts: dict[int, str] = {}
    for host, index in indices.items():
        entry = shorten(f"{json.dumps(host)}: {json.dumps(index)}")
        if len(host.split()) != 1 or "/" in host:
            raise UsageError(f"{NODE_MAP} has the entry {entry}, whose key is not a host's name. {form}")
        if type(index) is not int or not 0 <= index < len(indices) or index in hosts:
            raise UsageError(
                f"{NODE_MAP} has the entry {entry}, but its hosts must have the numbers 0 to "
                f"{len(indices) - 1}, each once. {form}"
            )
        hosts[index] = host.strip()
    return [hosts[index] for index in range(len(hosts))]


def own_index(hosts: list[str]) -> int:
    name = socket.gethostname()
    for matches in (name.__eq__, lambda host: host.partition(".")[0] == name.partition(".")[0]):
        if found := [index for index, host in enumerate(hosts) if matches(host)]:
            return found[0]
    raise UsageError(f"{NODE_MAP} does not list this machine, {name}. Add it, or remove the file.")
