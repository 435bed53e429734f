"""Turns the flags of `rankrun submit` into the options of sbatch."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_whole
from rankrun._cli.submit import commands
from rankrun._cli.submit.cpus import fair_shares
from rankrun._cli.submit.flags import PASSED_ON
from rankrun._cli.submit.folder import outputs
from rankrun._model.faults import check_ranks
from rankrun._model.options import Options
from rankrun._plan.joining import node_range

_ARRAY = re.compile(r"-a|--ar(r|ra|ray)?(=|$)")  # sbatch takes any clear abbreviation
_EXIT_TIME = 15  # for rankrun to clean up and requeue, after the ranks' grace
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_INDICES = re.compile(r"\d+(-\d+(:\d+)?)?(,\d+(-\d+(:\d+)?)?)*(%\d+)?", re.ASCII)


class BatchRequest(NamedTuple):
    lines: list[str]  # for the script
    words: list[str]  # those that were flags once more, since only sbatch's own words beat its variables


def make_request(values: Mapping[str, Any], options: Options, name: str, folder: str) -> BatchRequest:
    """Asks for what the flags say, for a job that has this name unless they give one."""
    if "array" in values:
        values = {**values, "array": _indices(values["array"])}
    extra = list(map(_split, values.get("sbatch", ())))
    extra_words = [word for words in extra for word in words]
    array = "array" in values or os.environ.get("SBATCH_ARRAY_INX") or any(map(_ARRAY.match, extra_words))
    out, err = (os.path.join(folder.replace("%", "%%"), file) for file in outputs("%a" if array else ""))
    if "\\" in folder:
        raise UsageError(
            f"Slurm cannot write to a path with a backslash, as {folder} is. Give another --log-dir."
        )
    given = {flag.name[2:]: values[flag.key] for flag in PASSED_ON if flag.key in values}
    resources = _resources(values, options)
    if options.inject and (size := _count_ranks(resources)):
        check_ranks(options.inject, size)  # now, and not after the wait in the queue
    settings = {
        "job-name": name,
        **resources,
        "cpus-per-task": values.get("cpus_per_task"),
        **given,
        "kill-on-invalid-dep": "yes" if "dependency" in values else None,  # or it would wait for ever
        "output": out,
        "error": err,
        "open-mode": "append",  # a requeued job keeps its earlier output
        # B: only rankrun gets it. In the ranks it would kill the workers that they have started.
        "signal": f"B:USR1@{_warning(values, options)}",
    }
    directives = [[f"--{key}={value}"] for key, value in settings.items() if value is not None]
    directives.append(["--requeue" if values["max_requeues"] else "--no-requeue"])
    lines = ["#SBATCH " + " ".join(map(_for_sbatch, words)) for words in directives + extra]
    again = [key for key in given if not any(word.startswith(f"--{key}") for word in extra_words)]
    request = BatchRequest(lines, [f"--{key}={given[key]}" for key in again])
    return _with_cpus(request, fair_shares(values, resources, extra_words, is_array=bool(array)))


def _with_cpus(request: BatchRequest, counts: Sequence[int]) -> BatchRequest:
    """Adds the first count that Slurm would take, so that a default never costs a job its place."""
    tries = [request._replace(lines=[*request.lines, f"#SBATCH --cpus-per-task={count}"]) for count in counts]
    if not tries:
        return request
    taken = (one for one in [*tries, request] if commands.would_take(one.lines, one.words))
    return next(taken, tries[0])  # with none, the trouble is another, such as nodes that are down for now


def _indices(text: str) -> str:
    if not _INDICES.fullmatch(plain := re.sub(r"\s*([-,:%])\s*", r"\1", text.strip().strip("[]"))):
        raise UsageError(f"--array needs indices, as in 0-9, 1,3,7, 0-15:4 or 0-99%8, not {text!r}.")
    return plain


def _resources(values: Mapping[str, Any], options: Options) -> dict[str, object]:
    """Translates the counts of nodes, ranks and GPUs into sbatch's options. None leaves one out."""
    gpus, each = values.get("gpus"), values.get("gpus_per_node")
    if gpus and each:
        raise UsageError("--gpus counts the GPUs of all nodes, and --gpus-per-node those of each. Give one.")
    nodes: object = values.get("nodes")
    if nodes is None and options.nnodes is not None:
        least, most = node_range(options)
        nodes = most if least == most else f"{least}-{most}"
    wanted: dict[str, object] = {
        "nodes": nodes,
        "gres": f"gpu:{each}" if each else None,
        "gpus": gpus or None,
    }
    if isinstance(options.nproc_per_node, int):
        return wanted | {"ntasks": options.n, "ntasks-per-node": options.nproc_per_node}
    if options.n:
        return wanted | {"ntasks": options.n}
    if gpus:
        return wanted | {"ntasks": gpus, "gpus-per-task": 1, "gpus": None}
    return wanted | {"ntasks-per-node": each or None}


def _count_ranks(resources: Mapping[str, object]) -> int | None:
    """Returns None unless the request says."""
    total, nodes, each = (resources.get(name) for name in ("ntasks", "nodes", "ntasks-per-node"))
    if is_whole(total):
        return total
    return nodes * each if is_whole(nodes) and is_whole(each) else None


def _warning(values: Mapping[str, Any], options: Options) -> int:
    """Returns how many seconds before the time limit to be warned. Slurm may warn a minute earlier."""
    if "warn_before" in values:
        return int(values["warn_before"])
    seconds = options.grace_after_signal + _EXIT_TIME
    if (match := _TIME.fullmatch(values.get("time", ""))) and any(int(part or 0) for part in match.groups()):
        days, *given = (None if part is None else int(part) for part in match.groups())
        parts = [part for part in given if part is not None]
        units = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
        limit = (days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
        seconds = min(seconds, max(limit, 60) / 4)  # or a short job would be warned as it starts
    return round(min(seconds, 65535))


def _split(text: str) -> list[str]:
    """Splits a value of --sbatch: `--comment=a b` is one word, and `--qos high --exclusive` three."""
    try:
        words = [text] if re.fullmatch(r"--[\w-]+=(?!.* -)[^'\"].*", text, re.DOTALL) else shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--sbatch {text!r} cannot be split into words: {error}.") from None
    if not words or not words[0].startswith("-"):
        raise UsageError(f"--sbatch takes sbatch's own options, as in --sbatch=--mem=64G, not {text!r}.")
    return words


def _for_sbatch(word: str) -> str:
    """Quotes a word for an #SBATCH line, which no shell reads."""
    if not word.isprintable():
        raise UsageError(f"an sbatch option cannot hold a line break or other control character: {word!r}.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'
