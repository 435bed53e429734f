"""Lists on the driver's machine the agents that --keep-warm has left on nodes, for `rankrun ps` and `stop`.

It goes by the line that each node's usher (_agent/usher.py) prints when the job is over.
"""

import contextlib
import os
import re
import shlex
import time
from binascii import crc32
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankrun._base.text import shorten
from rankrun._records import registry
from rankrun._transport import bootstrap

_LEFT = re.compile(bootstrap.FAREWELL + r" ([01]) (\S+) ?((?:\d+:\d+ ?)*)")
_ALIVE = '[ "$(cut -d" " -f22 /proc/{}/stat 2>/dev/null)" = {} ]'
# Runs each word as a command. By the time in $0 the agents have ended, and it need not log in.
_ALL_AT_ONCE = (
    '[ "$(date +%s)" -le "$0" ] || exit 0; _jobs=; _status=0; '
    'for _line; do eval "$_line" & _jobs="$_jobs $!"; done; '
    'for _job in $_jobs; do wait "$_job" || _status=1; done; exit $_status'
)


class Farewell(NamedTuple):
    is_holding: bool  # the usher stays, and with it the command that started it
    host: str
    agents: list[tuple[str, str]]  # the pid and the start time of each that waits on the node


def farewell_in(text: str) -> Farewell | None:
    match = _LEFT.search(text)
    return Farewell(match[1] == "1", match[2], re.findall(r"(\d+):(\d+)", match[3])) if match else None


def list_holder(pid: int, hosts: Sequence[str]) -> None:
    """Lists a launcher that lasts as long as its kept agents, and whose end is theirs."""
    with contextlib.suppress(OSError):
        registry.register(f"kept-{pid}", "template", _title(hosts), pid=pid)


def list_logins(nodes: Mapping[str, tuple[list[str], Farewell | None]], seconds: float) -> None:
    """Lists the agents of these hosts as one entry. Each host has the words of its login."""
    id = f"kept-{crc32(ascii(sorted((host, it[0]) for host, it in nodes.items())).encode()):08x}"
    here = os.uname().nodename  # an agent of this machine lists itself
    kept = {host: (shell, it) for host, (shell, it) in nodes.items() if it and it.agents and it.host != here}
    if not kept:
        return registry.remove(id)

    def on_each(action: str) -> list[str]:
        lines = []
        for shell, farewell in kept.values():
            steps = [
                action.format(pid=pid, alive=_ALIVE.format(pid, birth)) for pid, birth in farewell.agents
            ]
            lines.append(shlex.join([*shell, bootstrap.for_login("; ".join([*steps, "true"]))]))
        return ["sh", "-c", _ALL_AT_ONCE, str(int(time.time() + min(seconds, 1e9)) + 1), *lines]

    check = on_each("{alive} && echo running")
    cancel = on_each("{alive} && kill -ALRM {pid}; while {alive}; do sleep 0.1; done")  # kept.RETIRE
    with contextlib.suppress(OSError):
        registry.register(id, "template", _title(list(kept)), check=check, cancel=cancel)


def _title(hosts: Sequence[str]) -> str:
    return shorten(f"keeps imports warm on {', '.join(hosts)}", 200)
