"""Decides which settings count for a command line, and writes them in among its flags.

From the strongest down: flags, the profile that they name, the variables of torchrun and Slurm, and the
general table. Each drops from those below it the same setting, and whatever says the same in other words.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.settings import file
from rankrun._cli.submit import flags as submit
from rankrun._cli.syntax import Flag
from rankrun._transport.table import FOR_ALLOCATION, FOR_HOSTS, TRANSPORTS

_HOSTS = {"hosts", "hostfile"}
_COUNTS = {"n", "nnodes", "nodes", "nproc_per_node"}
_JOINING = {"node_rank", "rdzv_backend", "rdzv_endpoint"}
_OF_A_TRANSPORT = {"via", "cmd", "pod_template"}
_ELSEWHERE = {*_HOSTS, *_OF_A_TRANSPORT, "on"}
_MEMORY = {"mem", "mem_per_cpu", "mem_per_gpu"}
_RIVALS: dict[str, set[str]] = {
    "n": _COUNTS,
    "nproc_per_node": {"n"},
    **{key: {"n", "nnodes", "nodes", "standalone"} for key in ("nnodes", "nodes")},
    **{key: {"n", "nproc_per_node", "gpus", "gpus_per_node", "gres"} for key in ("gpus", "gpus_per_node")},
    "gres": {"gpus", "gpus_per_node"},
    **{key: {*_HOSTS, *_JOINING, "nnodes", "standalone"} for key in _HOSTS},
    "via": {*_JOINING, "standalone"},
    **{key: {*_ELSEWHERE, "n", "standalone"} for key in _JOINING},
    "standalone": {*_ELSEWHERE, *_JOINING, "nnodes"},
    "cold": {"preload", "keep_warm"},
    **{key: {"cold"} for key in ("preload", "keep_warm")},
    "grace": {"shutdown_timeout"},
    **dict.fromkeys(_MEMORY, _MEMORY),
    "cpus_per_gpu": {"cpus_per_task"},
    "cpus_per_task": {"cpus_per_gpu"},
}
_NOT_FOR = {
    "": submit.KEYS,
    "submit": {*submit.REFUSED, *_JOINING, "standalone", "ship"},
    "doctor": {*submit.KEYS, "detach", "keep_warm"},
}
# --no-NAME leaves a setting out. Where a flag has that name already, it wins as any other does.
_TAKING_BACK = [
    Flag(f"--no-{name}", turns_off=f"without_{flag.key}")
    for name, flag in file.SETTABLE.items()
    if not flag.turns_off and f"--no-{name}" not in ("--no-python", *(f.name for f in file.SETTABLE.values()))
]


class _Typed(NamedTuple):
    values: dict[str, Any]
    flags: list[str]  # without those that are about the settings
    rest: list[str]


def merged(
    words: list[str], subcommands: Collection[str], files: Mapping[str, bytes], environ: Mapping[str, str]
) -> list[str]:
    """Does the work of `applied`, given the files that may have settings."""
    typed, front, subcommand = _typed(words, ()), _Typed({}, [], []), ""
    if typed.rest[:1] and typed.rest[0] in subcommands and _is_front(typed):
        front, subcommand, own = typed, typed.rest[0], typed.rest[1:]
        typed = _Typed({}, [], own)
        if subcommand in file.WITH_SETTINGS:
            typed = _typed(own, submit.FLAGS if subcommand == "submit" else ())
    given, added = front.values | typed.values, []
    if not given.keys() & {"no_settings", "help", "version"}:
        added = _chosen(given, subcommand, files, environ)
    elif "no_settings" in given and "profile" in given:
        raise UsageError("--profile picks settings, and --no-settings leaves all out. Give one of them.")
    flags = [word for word, _ in added]
    if subcommand:
        front.flags.extend(word for word in flags if word.startswith("--on="))
        flags = [word for word in flags if not word.startswith("--on=")]
    if subcommand in _NOT_FOR:
        origins = [f"--origin={parser.shown(word)}\n{place}" for word, place in added]
        flags = ["--no-settings", *flags, *origins * ("dry_run" in given)]
    return [*front.flags, *filter(None, [subcommand]), *flags, *typed.flags, *typed.rest]


def _is_front(typed: _Typed) -> bool:
    """Tells whether the flags stand before a subcommand, and not before a program of the same name."""
    about_it = {key.removeprefix("without_") for key in typed.values} & {"on", "profile", "no_settings"}
    return not typed.values or bool(about_it and not typed.values.keys() & {"c", "module", "no_python"})


def _typed(words: list[str], more: Iterable[Flag]) -> _Typed:
    syntax = parser.job_syntax([*more, *_TAKING_BACK])
    flags, start = [], 0
    for flag, _, last in syntax.scan(words)[0]:
        if flag.key not in ("profile", "no_settings") and flag not in _TAKING_BACK:
            flags += words[start : last + 1]
        start = last + 1
    return _Typed(syntax.split(words)[0], flags, words[start:])


def _chosen(
    given: Mapping[str, Any], subcommand: str, files: Mapping[str, bytes], environ: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Lists the words to add, each with the table that it comes from."""
    profile = given.get("profile")
    # A rank that starts a job of its own, or lists the jobs, does not mean all the project's hosts again.
    is_nested = "TORCHELASTIC_RUN_ID" in environ and subcommand != "submit"
    if profile is None and (is_nested or subcommand not in _NOT_FOR):
        return []
    if (settings := file.read(files)) is None:
        if profile is None:
            return []
        raise UsageError(
            f"there is no profile {profile!r}, since no pyproject.toml from here up has [tool.rankrun]. "
            f"Add [tool.rankrun.profile.{profile}] to the project's."
        )
    others = {flag.key for flag in file.SETTABLE.values()} - {"on"}
    choice = _Choice(_NOT_FOR.get(subcommand, others))
    choice.taken |= {key.removeprefix("without_") for key in given if key.startswith("without_")}
    choice.take(given)
    if subcommand == "submit":
        choice.via = choice.via or FOR_ALLOCATION
    for layer in settings.of(profile, subcommand) if profile is not None else ():
        choice.add(layer)
    if not subcommand:
        choice.take(parser.defaults(choice.values, environ))
    if "SLURM_JOB_ID" in environ:  # the nodes are at hand
        choice.taken |= {*_HOSTS, "on", "detach"}
        choice.via = choice.via or FOR_ALLOCATION
    for layer in settings.of(None, subcommand):
        choice.add(layer)
    return choice.words


class _Choice:
    """Goes from the strongest source to the weakest, and keeps what none before has spoken of."""

    def __init__(self, unwanted: Iterable[str]) -> None:
        self.taken = set(unwanted)
        self.via = ""
        self.values: dict[str, Any] = {}
        self.words: list[tuple[str, str]] = []

    def take(self, values: Mapping[str, Any]) -> None:
        self.values = {**values, **self.values}
        self.via = self.via or values.get("via", "")
        for key, value in values.items():
            for subject in (_subject(key, one) for one in value) if key in _LISTS else [key]:
                self.taken |= {subject, *_RIVALS.get(subject, ())}

    def add(self, layer: file.Layer) -> None:
        unwanted = self.taken | self._unfit(layer)
        kept = [
            word
            for key, words in layer.flags.items()
            for word in words
            if unwanted.isdisjoint([key, _subject(key, word.partition("=")[2])])
        ]
        self.words[:0] = [(word, layer.place) for word in kept]
        self.take(submit.SYNTAX.split(kept)[0])
        self.taken |= {key for key, words in layer.flags.items() if not words}

    def _unfit(self, layer: file.Layer) -> set[str]:
        """Names what in this table belongs to another way of reaching the nodes than the chosen one."""
        own = next((word.partition("=")[2] for word in layer.flags.get("via", ())), "")
        own = own or (FOR_HOSTS if any(map(layer.flags.get, _HOSTS)) else "")
        unfit = set()
        if self.via in TRANSPORTS:
            traits = TRANSPORTS[self.via]
            unfit |= _OF_A_TRANSPORT if own not in ("", self.via) or traits.is_local else set()
            unfit |= _HOSTS if "hosts" not in traits.nodes_from else set()
        if own and self.values.keys() & _HOSTS and "hosts" not in TRANSPORTS[own].nodes_from:
            unfit |= _OF_A_TRANSPORT
        return unfit


_LISTS = {flag.key for flag in file.SETTABLE.values() if flag.repeats}


def _subject(key: str, text: str) -> str:
    """Names what a flag's value is about. Those that may be repeated add up, unless that is the same."""
    if key == "sbatch" and (option := re.fullmatch(r"--([\w-]+)([= ](?!.* -).*)?", text)):
        return option[1].replace("-", "_")  # which may be the key of one of submit's flags
    return f"{key} {text.partition('=')[0]}" if key in _LISTS else key
