"""The flags of the rankrun command, as a table."""

from collections.abc import Callable
from typing import NamedTuple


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
    Flag("--grace", "S", "between SIGTERM and SIGKILL (5 after a failure, 30 after a signal)", float),
    Flag("--start-timeout", "S", "limit on waiting for nodes", float),
    Flag("--node-timeout", "S", "silence after which a node is lost (20)", float),
    Flag("--hang-timeout", "S", "fail when ranks wait for a peer this long", float),
    Flag("--on-deadlock", "DO", "stop (default) or warn"),
    Flag("--env", "K=V", "set a variable in every rank", repeats=True),
    Flag("--clean-env", "", "start from a minimal environment"),
    Flag("--envfile", "F", "source this shell file on each node"),
    Flag("--framework", "NAME", "torch, paddle, jax, tensorflow or deepspeed"),
    Flag("--label", "", "prefix lines with [rank N] (default on a terminal)"),
    Flag("--no-label"),
    Flag("--preload", "M,...", "import these once, before forking", repeats=True),
    Flag("--cold", "", "start every rank as a fresh interpreter"),
    Flag("--keep-warm", "S", "keep the imports for the next command", float),
    Flag("--dry-run", "", "print the plan and why; with --json, as one object"),
    Flag("--json"),
    Flag("--version", "", "print the version"),
    Flag("--help", short="-h"),
)

# Only these may be abbreviated, as they may in torchrun.
TORCHRUN = (
    Flag("--module", "", "the program is a module", short="-m"),
    Flag("--no-python", "", "the program is any command"),
    Flag("--nproc-per-node", "N", "ranks on each node, or gpu, cpu or auto", count_or_word),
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
)
