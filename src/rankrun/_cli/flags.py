"""Lists the flags of a job's command line.

Most are options, and follow from their declarations in `_model/options.py`. The rest are written here: they
say what the program is or what to print, or are torchrun's and end at this front door.
"""

import signal
from collections.abc import Callable, Iterator

from rankrun._cli.syntax import HELP, BadValue, Flag
from rankrun._model.options import flag
from rankrun._plan.options import OPTIONS


def _of_options(*, torchrun: bool) -> Iterator[Flag]:
    for name, option in OPTIONS.items():
        if option.torchrun == torchrun:
            yield Flag(flag(name), option.metavar, option.help, option.kind.read, repeats=option.kind.repeats)
            if option.kind.negatable:
                yield Flag(flag(f"no_{name}"), turns_off=name)


def _streams(text: str) -> int | dict[int, int]:
    """Reads a bit for standard output and one for error, for all local ranks or for each its own."""
    pairs = [part.strip().split(":") for part in text.split(",")]
    if all(pair[-1] in ("0", "1", "2", "3") for pair in pairs):
        if len(pairs) == len(pairs[0]) == 1:
            return int(text)
        if all(len(pair) == 2 and pair[0].isdecimal() for pair in pairs):
            return {int(rank): int(bits) for rank, bits in pairs}
    raise BadValue("0 (none), 1 (stdout), 2 (stderr), 3 (both), or one for each local rank as in 0:1,1:3")


def _ranks(text: str) -> set[int]:
    try:
        return set(map(int, text.split(",") if text else []))
    except ValueError:
        raise BadValue("local ranks, as in 0,1,2") from None


def _texts(text: str) -> list[str]:
    """Splits at commas. Two of them stand for one that belongs to a text."""
    return [part.replace("\0", ",") for part in text.replace(",,", "\0").split(",")] if text else []


def _signals(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(signal.Signals.__members__) - {"SIGKILL", "SIGSTOP", "SIGCHLD"}:
        raise BadValue("signals that can be caught and are meant for the job, as in SIGTERM,SIGUSR1")
    return names


def _one_of(*choices: str, why: str = "") -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise BadValue(" or ".join(choices) + (why and f" ({why})"))
        return text

    return read


START_METHODS = ("spawn", "fork", "forkserver")
NUMA_MODES = ("node", "socket", "exclusive", "core-complex")

OWN = (
    *_of_options(torchrun=False),
    Flag("-c"),
    Flag("--detach", "", "print the job's id and return; the job needs this terminal no more"),
    Flag("--on", "HOST", "run this command from HOST, with a copy of the project"),
    Flag("--profile", "NAME", "defaults from pyproject.toml's [tool.rankrun.profile.NAME]; or --no-settings"),
    Flag("--no-settings"),
    Flag("--dry-run", "", "print the plan and why; with --json, as one object"),
    Flag("--json"),
    Flag("--version"),
    HELP,
)

# Only these may be abbreviated, as they may in torchrun, and only these have a PET_ variable.
TORCHRUN = (
    Flag("--module", short="-m"),
    Flag("--no-python"),
    Flag("--use-env"),  # of torch.distributed.launch, where it asks for what is the rule here
    *_of_options(torchrun=True),
    Flag("--redirects", "STREAMS", read=_streams, short="-r"),
    Flag("--tee", "STREAMS", read=_streams, short="-t"),
    Flag("--local-ranks-filter", "R,...", read=_ranks),
    Flag("--duplicate-stdout-filters", "TEXT,...", read=_texts),
    Flag("--duplicate-stderr-filters", "TEXT,...", read=_texts),
    Flag("--role", "NAME"),
    Flag("--log-line-prefix-template", "TEXT"),
    Flag("--run-path"),
    Flag("--signals-to-handle", "SIG,...", read=_signals),
    Flag("--virtual-local-rank"),
    Flag("--numa-binding", "MODE", read=_one_of(*NUMA_MODES)),
    Flag("--start-method", "NAME", read=_one_of(*START_METHODS)),
    Flag("--monitor-interval", "S", read=float),
    Flag("--exit-barrier-timeout", "S", read=float),
    Flag("--logs-specs", "NAME", read=_one_of("default", why="rankrun loads none of torchrun's plug-ins")),
    Flag("--event-log-handler", "NAME", read=_one_of("null", "console", "dynamic_rendezvous")),
)
