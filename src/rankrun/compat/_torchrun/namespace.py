"""Builds torchrun's argparse parser from the command's table of flags, and reads its namespaces."""

import argparse
import os
from typing import Any

from rankrun._cli import parser
from rankrun._cli.flags import TORCHRUN
from rankrun._cli.syntax import Flag
from rankrun.compat._torchrun.settings import AS_PARSED, CHOICES

_FLAGS = [flag for flag in AS_PARSED if flag.key != "use_env"]  # torch.distributed.launch adds that itself

# Callers read these from the namespace. A switch is False, and any other flag None.
_DEFAULTS = {
    **dict.fromkeys(["rdzv_endpoint", "rdzv_conf", "local_ranks_filter", "log_line_prefix_template"], ""),
    **dict.fromkeys(["redirects", "tee"], "0"),
    **dict.fromkeys(["max_restarts", "node_rank"], 0),
    "nnodes": "1:1",
    "nproc_per_node": "1",
    "rdzv_backend": "static",
    "rdzv_id": "none",
    "master_addr": "127.0.0.1",
    "monitor_interval": 0.1,
    "start_method": "spawn",
    "event_log_handler": "null",
    "role": "default",
    "signals_to_handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
}
_LISTS = ("duplicate_stdout_filters", "duplicate_stderr_filters")

# The table has no help for these, since the command's --help must fit a screen.
_HELP = {
    "module": "the program is a module, as for python -m",
    "no_python": "the program is a command",
    "run_path": "the program is a script, whatever else is given",
    "standalone": "one node, this one, on a free port",
    "nnodes": "the number of nodes, or a range",
    "node_rank": "this node's number, with the static backend",
    "master_addr": "node 0's address, with the static backend",
    "master_port": "the port there (29500; on one node a free one)",
    "local_addr": "the address at which the others reach this node",
    "rdzv_backend": "static, or c10d to number nodes as they come",
    "rdzv_endpoint": "where the nodes meet",
    "rdzv_id": "the job's name, the same on all nodes",
    "rdzv_conf": "timeout for static; join_timeout, last_call_timeout and is_host for c10d",
    "shutdown_timeout": "seconds for the ranks to end after a signal (30)",
    "signals_to_handle": "signals that stop the job",
    "redirects": "write to files: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:1,1:3",
    "tee": "as --redirects, and also to the console",
    "local_ranks_filter": "the local ranks that the console shows",
    **dict.fromkeys(_LISTS, "copy the teed lines that hold one of these texts to a file"),
    "role": "for ROLE_NAME and the prefix of teed lines",
    "log_line_prefix_template": "that prefix, with ${role_name}, ${rank}, ${local_rank} and ${hostname}",
    "virtual_local_rank": "each rank has LOCAL_RANK=0, and sees one GPU",
    "numa_binding": "bind each rank to processors near its GPU",
}


def build_parser() -> argparse.ArgumentParser:
    """Uses only argparse's own actions, since callers move them into parsers of their own."""
    built = argparse.ArgumentParser(description="Starts ranks with rankrun, from torchrun's options.")
    for flag in _FLAGS:
        names = dict.fromkeys(filter(None, [flag.short, flag.name, f"--{flag.key}"]))
        built.add_argument(*names, help=flag.help or _HELP.get(flag.key, "has no effect"), **_reading(flag))
    built.add_argument("training_script", help="the program")
    built.add_argument("training_script_args", nargs=argparse.REMAINDER, help="its arguments")
    return built


def _reading(flag: Flag) -> dict[str, Any]:
    if not flag.metavar:
        return {"action": "store_true", "default": bool(parser.defaults({}, os.environ, [flag]))}
    # As text, which argparse reads only if the command line does not have the flag.
    variable = parser.defaults({}, os.environ, [flag._replace(read=str)])
    default = variable.get(flag.key, [] if flag.key in _LISTS else _DEFAULTS.get(flag.key))
    if flag.key in CHOICES:
        return {"default": default, "choices": list(CHOICES[flag.key])}
    read = next(it.read for it in TORCHRUN if it.key == flag.key) if flag.key in _LISTS else flag.read
    return {"default": default, "type": read, "metavar": flag.metavar}


def read(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """Gives the settings that differ from the defaults, and the program's words.

    Callers put more in a namespace, such as their own flags, and those are none of rankrun's.
    """
    found = {flag.key: getattr(args, flag.key, None) for flag in _FLAGS}
    settings = {key: value for key, value in found.items() if value != _DEFAULTS.get(key)}
    words = [args.training_script, *args.training_script_args]
    return settings, [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in words]
