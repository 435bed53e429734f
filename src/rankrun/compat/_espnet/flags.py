"""Parses launch.py's flags, and the values of --host and --cmd."""

import argparse
import itertools
import shlex
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._plan.hosts import mentions

DEFAULT_CMD, DEFAULT_ENVFILE = "utils/run.pl", "path.sh"

_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


class Slot(NamedTuple):
    """One rank of --host."""

    host: str
    device: int | None


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Keeps a bare --debug from taking the command for its value. Forks of ESPnet write it both ways."""
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(itertools.takewhile("--".__ne__, words)):
            if word == "--debug" and "".join(words[index + 1 : index + 2]).lower() not in _TRUTH:
                words[index] = "--debug=true"
        return super().parse_known_args(words, namespace)


def make_parser(prog: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=prog,
        description="Start an ESPnet trainer on one node or several, with the arguments that place it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--cmd", default=DEFAULT_CMD, help="a Kaldi job script and its options, such as 'slurm.pl --mem 4G'")
    add("--log", default="run.log", help="the log file, or - for standard output")
    add("--max_num_log_files", type=_count, default=1000, help="logs to keep, counting the new one")
    add("--ngpu", type=_count, default=1, help="GPUs on each node")
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--num_nodes", type=_count, default=1, help="nodes to ask of the queue")
    nodes.add_argument("--host", help="nodes to reach by ssh, with device ids if wanted: host1:0:2,host2")
    add("--envfile", type=_optional, default=DEFAULT_ENVFILE, help="sourced on each --host; may be none")
    add("--multiprocessing_distributed", type=_truth, default=True, help="on one node, a process a GPU")
    add("--master_port", type=_port, help="meet at this port of rank 0's host, not through a shared file")
    add("--master_addr", help="the address of rank 0's host")
    add("--init_file_prefix", default=".dist_init_", help="how that shared file's name begins")
    add("--debug", type=_truth, nargs="?", const=True, default=False, help="split the command's first word")
    add("args", nargs="+", help="the trainer's command, after --")
    return parser


def split_cmd(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--cmd {text!r} cannot be split into words ({error}). Check its quotes.") from None
    if not words:
        raise UsageError(f"--cmd is empty. Name a job script, such as {DEFAULT_CMD}.")
    return words


def read_hosts(text: str, ngpu: int) -> list[Slot]:
    """Gives a slot for each rank, in rank order."""
    slots = []
    for item in text.split(","):
        name, *words = (part.strip() for part in item.split(":"))
        devices = [whole_number(word) for word in words]
        try:
            if [host.name for host in mentions(name)] != [name]:
                raise UsageError(f"{name!r} is not the name of one host.")
            if None in devices:
                raise UsageError(f"{words[devices.index(None)]!r} is not a device id.")
        except UsageError as error:
            raise UsageError(f"--host has the item {item!r}. {error} Write host1:0:2,host2.") from None
        slots += [Slot(name, device) for device in devices or list[int | None](range(ngpu)) or [None]]
    return slots


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return _TRUTH[text.lower()]


def _optional(text: str) -> str | None:
    return None if text.strip().lower() in ("none", "null", "nil") else text


def _count(text: str) -> int:
    if (value := whole_number(text.strip())) is None:
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return value


def _port(text: str) -> int:
    if not 0 < (value := whole_number(text.strip()) or 0) < 65536:
        raise argparse.ArgumentTypeError(f"must be a port from 1 to 65535, not {text!r}")
    return value
