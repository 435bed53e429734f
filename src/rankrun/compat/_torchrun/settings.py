"""Makes a command of torchrun's settings, and judges them as torchrun does.

torchrun's parser checks only numbers and choices. Any other bad value is a ValueError once the job is run,
and a setting that does not apply is never looked at. The rankrun command is stricter in both.
"""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._cli import parser
from rankrun._cli.flags import NUMA_MODES, START_METHODS, TORCHRUN
from rankrun._environ.devices import IN_TORCH
from rankrun._model.options import Options
from rankrun._model.plan import MAX_RANKS
from rankrun._plan import joining

CHOICES = {"start_method": START_METHODS, "numa_binding": NUMA_MODES}
# The flags as torchrun's parser reads them.
AS_PARSED = [
    flag if flag.read in (int, float) or flag.key in CHOICES else flag._replace(read=str) for flag in TORCHRUN
]

_FLAGS = {flag.key: flag for flag in TORCHRUN}
_OWN_LAYOUT = {"n", "hosts", "hostfile", "via"}
_STATIC_ONLY = ("node_rank", "master_addr", "master_port")
_RENDEZVOUS = ("rdzv_backend", "rdzv_endpoint", "rdzv_conf")
_TIMEOUTS = ("join_timeout", "last_call_timeout", "close_timeout", "read_timeout", "heartbeat_timeout")


def command_of(settings: Mapping[str, Any], program: Sequence[str], *hidden: str) -> parser.Command:
    """Takes whole settings, to which no PET_ variable adds, nor a `hidden` one. Raises UsageError."""
    values = {key: value for key, value in settings.items() if value is not None and value != ""}
    if "signals_to_handle" in values:
        values["signals_to_handle"] = _known_signals(values["signals_to_handle"])
    for key, value in values.items():
        if key in _FLAGS and isinstance(value, str) and _FLAGS[key].read is not str:
            values[key] = _FLAGS[key].value_of(value.strip() if key == "nproc_per_node" else value)
    if isinstance(values.get("max_restarts"), int):  # a huge one stands for no limit
        values["max_restarts"] = min(values["max_restarts"], MAX_RANKS)
    if not values.keys() & _OWN_LAYOUT:
        values.setdefault("nnodes", "1")  # which keeps it on this node of an allocation
        _keep_what_applies(values)
        if isinstance(kind := values.get("nproc_per_node"), str) and "env" not in values:
            values["nproc_per_node"] = _counted(kind)
    environ = {name: it for name, it in os.environ.items() if not name.startswith(("PET_", *hidden))}
    return parser.command_of(values, program, environ)


def _counted(kind: str) -> int | str:
    """Asks the caller's torch, if it has one, for the devices. That also knows a plug-in's, such as npu."""
    devices = getattr(sys.modules.get("torch"), IN_TORCH.get(kind, kind), None)
    if kind == "cpu" or not (devices and hasattr(devices, "device_count")):
        return kind
    return (devices.is_available() and int(devices.device_count())) or ("cpu" if kind == "auto" else kind)


def _known_signals(text: str) -> str:
    known = []
    for name in filter(None, map(str.strip, text.split(","))):
        if name in signal.Signals.__members__:
            known.append(name)
        else:
            print(f"rankrun: --signals-to-handle names {name!r}, which is no signal.", file=sys.stderr)
    return ",".join(known) or "SIGTERM"


def _keep_what_applies(values: dict[str, Any]) -> None:
    """Removes what the way of meeting does not read, and checks the rest even where one node needs none."""
    text = values.get("rdzv_conf", "").strip()
    conf = joining.settings(text)
    if text and not all(map(str.strip, text.split(","))):
        raise UsageError(f"--rdzv-conf {text} has a comma too many. Remove it.")
    least, most = joining.node_range(Options(nnodes=values["nnodes"]))
    endpoint, unread = values.get("rdzv_endpoint"), list[str]()
    if values.get("standalone"):
        unread += [*_STATIC_ONLY, *_RENDEZVOUS]
        _check_dynamic(text, None)
        if least == 1:  # no other node could find this one
            values["nnodes"] = "1"
    elif values.get("rdzv_backend", "static") != "static":
        unread += _STATIC_ONLY
        conf.pop("timeout", None)
        _check_dynamic(text, endpoint)
    else:
        conf = {key: text for key, text in conf.items() if key == "timeout"}
        if endpoint:
            unread += ["master_addr", "master_port"]
            if joining.endpoint(endpoint, None)[1] is None:
                raise UsageError(f"--rdzv-endpoint {endpoint} has no port. Write HOST:PORT.")
        elif most == 1 and "master_port" not in values:
            unread.append("node_rank")
    values["rdzv_conf"] = ",".join(map("=".join, conf.items()))
    for key in unread:
        values.pop(key, None)


def _check_dynamic(text: str, endpoint: str | None) -> None:
    conf = joining.settings(text)
    store = conf.get("store_type", "tcp").lower()
    if store not in ("tcp", "file"):
        raise UsageError(f"--rdzv-conf store_type must be tcp, not {store!r}.")
    if store == "tcp" and endpoint:
        joining.endpoint(endpoint, None)
    joining.is_host(text)
    for key in conf.keys() & _TIMEOUTS:
        if not whole_number(conf[key].replace(".", "", 1)):
            raise UsageError(f"--rdzv-conf {key} must be a number of seconds above 0, not {conf[key]!r}.")
