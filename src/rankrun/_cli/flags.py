"""The flags of the rankrun command, as a table."""

import signal
from collections.abc import Callable
from typing import NamedTuple


class BadValue(Exception):
    """A flag's reader cannot take the value. The text says what it needs."""


class Flag(NamedTuple):
    name: str
    value: str = ""  # as --help shows it; a switch has none
    help: str = ""
    read: Callable[[str], object] = str
    short: str = ""
    repeats: bool = False

    @property
    def key(self) -> str:
        return self.name.lstrip("-").replace("-", "_")


def count_or_word(text: str) -> int | str:
    return int(text) if text.lstrip("+-").isdecimal() else text


def _streams(text: str) -> int | dict[int, int]:
    """A bit for standard output and one for error: the same for all local ranks, or for each its own."""
    pairs = [part.strip().split(":") for part in text.split(",")]
    if all(pair[-1] in ("0", "1", "2", "3") for pair in pairs):
        if len(pairs) == len(pairs[0]) == 1:
            return int(text)
        if all(len(pair) == 2 and pair[0].isdecimal() for pair in pairs):
            return {int(rank): int(bits) for rank, bits in pairs}
    raise BadValue("0 (none), 1 (stdout), 2 (stderr), 3 (both), or one for each local rank as in 0:1,1:3")


def _ranks(text: str) -> set[int]:
    words = text.split(",") if text else []
    if not all(word.strip().isdecimal() for word in words):
        raise BadValue("local ranks, as in 0,1,2")
    return set(map(int, words))


def _texts(text: str) -> list[str]:
    """Two commas stand for one that belongs to a text."""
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


OWN = (
    Flag("-n", "N", "ranks in all (default 1, or the Slurm allocation's layout)", int),
    Flag("-c", "", "the program is a line of Python"),
    Flag("--hosts", "LIST", "nodes, as a,b:4,n[1-8]:2,c:gpus=0+2"),
    Flag("--hostfile", "F", "nodes, from an MPI, DeepSpeed, PBS or SGE file"),
    Flag("--via", "HOW", "local, ssh, slurm, mpi or queue"),
    Flag("--cmd", "WORDS", "the queue's command, or what stands for ssh, srun or mpirun"),
    Flag("--mpi-ranks", "", "one MPI task for each rank, for MPI programs"),
    Flag("--python", "P", "the nodes' interpreter"),
    Flag("--timeout", "S", "limit on the whole job", float),
    Flag("--grace", "S", "time for ranks to save after a failure or a signal (30)", float),
    Flag("--start-timeout", "S", "limit on waiting for nodes", float),
    Flag("--node-timeout", "S", "silence after which a node is lost (20)", float),
    Flag("--hang-timeout", "S", "fail when ranks wait for a peer this long", float),
    Flag("--on-deadlock", "DO", "stop (default) or warn"),
    Flag("--leftovers", "DO", "keep (default) or kill what a successful job leaves running"),
    Flag("--env", "K=V", "set a variable in every rank", repeats=True),
    Flag("--clean-env", "", "start from a minimal environment"),
    Flag("--envfile", "F", "source this shell file on each node"),
    Flag("--framework", "NAME", "torch, paddle, jax, tensorflow or deepspeed"),
    Flag("--label", "", "prefix lines with [rank N] (default on a terminal); or --no-label"),
    Flag("--no-label"),
    Flag("--preload", "M,...", "import these once, before forking", repeats=True),
    Flag("--cold", "", "start every rank as a fresh interpreter"),
    Flag("--keep-warm", "S", "keep the imports for the next command", float),
    Flag("--dry-run", "", "print the plan and why; with --json, as one object"),
    Flag("--json"),
    Flag("--version", "", "print the version"),
    Flag("--help", short="-h"),
)

# Only these may be abbreviated, as they may in torchrun, and only these have a PET_ variable.
TORCHRUN = (
    Flag("--module", "", "the program is a module", short="-m"),
    Flag("--no-python", "", "the program is any command"),
    Flag("--nproc-per-node", "N", "ranks on each node, or gpu, xpu, cpu or auto", count_or_word),
    Flag("--log-dir", "D", "folder for rank-N.log and report.json"),
    Flag("--max-restarts", "K", "restart after a failure", int),
    Flag("--standalone"),
    Flag("--nnodes", "N|MIN:MAX"),
    Flag("--node-rank", "R", read=int),
    Flag("--master-addr", "HOST"),
    Flag("--master-port", "PORT", read=int),
    Flag("--local-addr", "HOST"),
    Flag("--rdzv-backend", "NAME"),
    Flag("--rdzv-endpoint", "HOST:PORT"),
    Flag("--rdzv-id", "ID"),
    Flag("--rdzv-conf", "K=V,..."),
    Flag("--redirects", "STREAMS", read=_streams, short="-r"),
    Flag("--tee", "STREAMS", read=_streams, short="-t"),
    Flag("--local-ranks-filter", "R,...", read=_ranks),
    Flag("--duplicate-stdout-filters", "TEXT,...", read=_texts),
    Flag("--duplicate-stderr-filters", "TEXT,...", read=_texts),
    Flag("--role", "NAME"),
    Flag("--run-path"),
    Flag("--signals-to-handle", "SIG,...", read=_signals),
    Flag("--shutdown-timeout", "S", read=float),
    Flag("--virtual-local-rank"),
    Flag("--numa-binding", "MODE", read=_one_of("node", "socket", "exclusive", "core-complex")),
    Flag("--start-method", "NAME", read=_one_of("spawn", "fork", "forkserver")),
    Flag("--monitor-interval", "S", read=float),
    Flag("--logs-specs", "NAME", read=_one_of("default", why="rankrun loads none of torchrun's plug-ins")),
    Flag("--event-log-handler", "NAME", read=_one_of("null", why="rankrun's events are in report.json")),
    Flag("--use-env"),  # of torch.distributed.launch, where it asks for what is the rule here
)
