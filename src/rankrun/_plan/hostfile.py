"""Reads hostfiles in the forms of Open MPI, MPICH, DeepSpeed, PBS and Grid Engine.

Users bring the file that they have, so each line may be in any of these forms.
"""

import json
import os
import re

from rankrun._base.errors import UsageError
from rankrun._base.text import shorten
from rankrun._environ import hostlist
from rankrun._plan.hosts import Host, mentions, parse_share

MAX_BYTES = 64 * 2**20
MAX_LINES = 2 * hostlist.MAX_HOSTS
MAX_LINE = 100_000

_FORMS = "HOST, HOST:4, HOST slots=4, HOST gpus=0+2 or Grid Engine's HOST 4 QUEUE RANGE"
# Open MPI's and MPICH's spellings. The interface name is accepted and unused: the network finds itself.
_KEYS = {
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max"), "max_slots"),
    **dict.fromkeys(("user", "username"), "user"),
    "gpus": "gpus",
    "ifhn": "ifhn",
}
# Byte-order marks left by joining files, what comes with text pasted from a web page, and DOS's end mark.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a"))


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """Returns each mention of a host in the file, in order, with names in lower case."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"{name}: Cannot read the hostfile: {reason}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name}: A hostfile may hold {MAX_BYTES // 2**20} MB at most. Check the path.")
    # PowerShell saves text as UTF-16. json's function knows that and the byte-order marks, and is not about
    # JSON at all. Bytes of an old code page are replaced, since in a comment they do no harm.
    text = data.decode(json.detect_encoding(data), "replace").translate(_INVISIBLE)
    # Not splitlines(), which also breaks at characters that editors do not count as line ends.
    text = re.sub(r"\r{0,2}\n|\r", "\n", text)
    if text.count("\n") > MAX_LINES:
        raise UsageError(f"{name}: A hostfile may have {MAX_LINES:,} lines at most. Check the path.")
    hosts: list[Host] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            hosts += _parse_line(line.partition("#")[0], hostlist.MAX_HOSTS - len(hosts))
        except UsageError as error:
            raise UsageError(f"{name}:{number}: {error} Expected {_FORMS}.") from None
    if not hosts:
        raise UsageError(f"{name}: The hostfile names no host. Write one a line, as {_FORMS}.")
    return hosts


def _parse_line(line: str, room: int) -> list[Host]:
    """Returns the hosts of a line without its comment, of which there may be `room` at most."""
    if len(line) > MAX_LINE:
        raise UsageError(f"A line may have {MAX_LINE:,} characters at most.")
    if "\ufffd" in line or "\0" in line:
        raise UsageError("The line is in an encoding that cannot be read. Save the whole file as UTF-8.")
    line = re.sub(r" ?([=:,+]) ?", r"\1", " ".join(line.split()))
    if not line:
        return []
    names, *words = re.findall(r"(?:\[[^\[\]]*\]|\S)+", line)
    settings = _settings(words)
    if "user" in settings:
        names = ",".join(f"{settings['user']}@{item}" for item in hostlist.split(names))
    hosts = [host._replace(name=_lower(host.name)) for host in mentions(names, room)]
    share = _share(settings)
    if not hosts and words:
        raise UsageError("The line names no host.")
    if share is None:
        return hosts
    if any(host.slots for host in hosts):
        raise UsageError("The count is given twice.")
    return [Host(host.name, *share) for host in hosts]


def _settings(words: list[str]) -> dict[str, str]:
    """Reads the words after a host's name, under the keys of `_KEYS`."""
    # Grid Engine's queue is always QUEUE@HOST, which tells its lines from a list of several hosts.
    if words and words[0].isdigit() and (len(words) == 1 or (len(words) <= 4 and "@" in words[1])):
        return {"slots": words[0]}
    settings = {}
    for word in words:
        spelling, equals, value = word.partition("=")
        key = _KEYS.get(spelling.lower().replace("-", "_"))
        if not equals or key is None:
            raise UsageError(f"{shorten(word)!r} is not understood after the host's name.")
        if key in settings:
            raise UsageError(f"{key} is given twice.")
        settings[key] = value
    return settings


def _share(settings: dict[str, str]) -> tuple[int, tuple[int, ...]] | None:
    """Returns the slots and GPUs that the settings give a host, or None if they do not say."""
    slots, most = (parse_share(settings[key]) if key in settings else None for key in ("slots", "max_slots"))
    if slots and most and slots[0] > most[0]:
        raise UsageError(f"slots={slots[0]} is more than max_slots={most[0]}.")
    if "gpus" not in settings:
        return slots or most
    gpus = parse_share(f"gpus={settings['gpus']}")
    if slots and slots[0] != gpus[0]:
        raise UsageError(f"slots={slots[0]} does not match gpus=, which lists the ids of {gpus[0]}.")
    return gpus


def _lower(name: str) -> str:
    """Lowers the machine's name only, since case matters in a user's."""
    user, at, machine = name.rpartition("@")
    return user + at + machine.lower()
