"""Declares the options of a job, which the command, Launcher and the test front ends share.

Each option is one field of `Options`. Its flag and line of --help (`_cli/flags.py`), its check
(`_plan/options.py`) and its keyword of Launcher (`_launcher/keywords.py`) all follow from that field.
"""

import os
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rankrun._model import option_kinds as kinds
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.option_kinds import PATH, SWITCH, TEXT, Kind, count, one_of, seconds


class Option(NamedTuple):
    kind: Kind
    default: object
    metavar: str  # stands for the value in --help; a switch has none
    help: str
    torchrun: bool  # torchrun has this flag too, so it may be abbreviated, and a PET_ variable may give it
    public: bool  # it has a flag and a keyword
    type: object = None


def option(
    kind: Kind,
    metavar: str = "",
    help: str = "",
    *,
    default: object,
    torchrun: bool = False,
    init: bool = True,
    kw_only: bool = True,
) -> Any:
    """Declares a field of Options. With `init=False` it has neither a flag nor a keyword.

    Type checkers know the names `default`, `init` and `kw_only` from dataclasses.
    """
    return Option(kind, default, metavar, help, torchrun, public=init)


def _faults(flag: str, given: object) -> tuple[str, ...]:
    if given is None or given == ():
        return ()
    from rankrun._model.faults import faults_of

    return tuple(map(str, faults_of(given, flag)))


FAULTS = Kind(_faults, repeats=True)
DECLARED: dict[str, Option] = {}  # the public options, by name

# Options is a named tuple, since the command must start its agent before it can afford to import
# dataclasses. Type checkers are told that it is a dataclass, from which they can derive typed keywords.
if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform

    _T = TypeVar("_T")

    @dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
    def record(cls: type[_T]) -> type[_T]: ...

    class _Path:
        """Takes any path, and gives text, which is what the check turns it into."""

        def __set__(self, options: object, value: str | os.PathLike[str] | None) -> None: ...
        def __get__(self, options: object, owner: object = None) -> str | None: ...

else:
    _Path = str | os.PathLike[str] | None

    def record(cls):
        """Makes a named tuple of the fields that the class declares, with the class's own methods."""
        fields = {name: value for name, value in vars(cls).items() if isinstance(value, Option)}
        for name, field in fields.items():
            if field.public:
                DECLARED[name] = field._replace(type=cls.__annotations__[name])
        values = namedtuple(cls.__name__, fields, defaults=[field.default for field in fields.values()])
        return type(cls.__name__, (values, cls), {"__doc__": cls.__doc__})


@record
class Options:
    """Holds the options, each named after its flag, in the order of --help. None leaves rankrun to choose."""

    # Which rank runs where
    n: int | None = option(
        count(1),
        "N",
        "ranks in all (default 1, or the Slurm allocation's layout)",
        default=None,
        kw_only=False,
    )
    nproc_per_node: int | str | None = option(
        kinds.RANKS_PER_NODE, "N", "ranks on each node, or gpu, xpu, cpu or auto", default=None, torchrun=True
    )
    hosts: str | Sequence[str] | None = option(
        TEXT, "LIST", "nodes, as a,b:4,n[1-8]:2,c:gpus=0+2", default=None
    )
    hostfile: _Path = option(PATH, "F", "nodes, from an MPI, DeepSpeed, PBS or SGE file", default=None)
    via: str | None = option(TEXT, "HOW", default=None)  # the plan, which knows the transports, adds them
    cmd: str | None = option(
        TEXT, "WORDS", "the queue's command, or what stands for ssh, srun, mpirun or kubectl", default=None
    )
    mpi_ranks: bool = option(SWITCH, help="one MPI task for each rank, for MPI programs", default=False)
    python: _Path = option(PATH, "P", "the nodes' interpreter", default=None)
    image: _Path = option(PATH, "IMAGE", "run the ranks in this container, or in pods of it", default=None)
    pod_template: _Path = option(PATH, "F", "the pods' volumes, tolerations and labels", default=None)

    # The project's way to the nodes and back
    ship: str = option(
        one_of("auto", "always", "never"),
        "WHEN",
        "copy the project to nodes: auto (where they lack it), always or never",
        default="auto",
    )
    ship_also: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = option(
        kinds.PATHS, "PATH", "ship this ignored file or folder too", default=()
    )
    fetch: bool = option(
        kinds.ON_OR_OFF, help="bring back what ranks write in a copy (default); or --no-fetch", default=True
    )

    # When a job ends, and what it leaves
    timeout: float | None = option(seconds(), "S", "limit on the whole job", default=None)
    grace: float | None = option(
        seconds(zero=True), "S", "time for ranks to save after a failure or a signal (30)", default=None
    )
    start_timeout: float | None = option(seconds(), "S", "limit on waiting for nodes", default=None)
    node_timeout: float = option(seconds(), "S", "silence after which a node is lost (20)", default=20.0)
    hang_timeout: float | None = option(
        seconds(), "S", "fail when ranks wait for a peer this long", default=None
    )
    on_deadlock: str = option(one_of("stop", "warn"), "DO", "stop (default) or warn", default="stop")
    leftovers: str = option(
        one_of("keep", "kill"),
        "DO",
        "keep (default) or kill what a successful job leaves running",
        default="keep",
    )

    # The ranks' environment
    env: Mapping[str, str] | None = option(
        kinds.VARIABLES, "K=V", "set a variable in every rank", default=None
    )
    clean_env: bool = option(SWITCH, help="start from a minimal environment", default=False)
    envfile: _Path = option(PATH, "F", "source this shell file on each node", default=None)
    framework: str = option(
        one_of(*FRAMEWORKS), "NAME", "torch, paddle, jax, tensorflow or deepspeed", default="torch"
    )

    # Where their output goes
    label: bool | None = option(
        kinds.ON_OR_OFF,
        help="prefix lines with [rank N] (default on a terminal); or --no-label",
        default=None,
    )
    log_dir: _Path = option(PATH, "D", "folder for rank-N.log and report.json", default=None, torchrun=True)

    insight: bool = option(
        kinds.ON_OR_OFF, help="note slow ranks and wrong training (default); or --no-insight", default=True
    )

    inject: str | Sequence[str] = option(
        FAULTS,
        "FAULT",
        "kill, raise, hang, slow or preempt a rank, as in kill:rank=1,step=20",
        default=(),
    )

    # The warm start
    preload: str | Sequence[str] = option(
        kinds.MODULES, "M,...", "import these once, before forking", default=()
    )
    cold: bool = option(SWITCH, help="start every rank as a fresh interpreter", default=False)
    keep_warm: float | None = option(seconds(), "S", "keep the imports for the next command", default=None)

    # Restarting, and joining other nodes, in torchrun's words
    max_restarts: int = option(count(0), "K", "restart after a failure", default=0, torchrun=True)
    standalone: bool = option(SWITCH, default=False, torchrun=True)
    nnodes: int | str | None = option(TEXT, "N|MIN:MAX", default=None, torchrun=True)
    node_rank: int | None = option(count(0), "R", default=None, torchrun=True)
    master_addr: str | None = option(TEXT, "HOST", default=None, torchrun=True)
    master_port: int | None = option(kinds.PORT, "PORT", default=None, torchrun=True)
    local_addr: str | None = option(TEXT, "HOST", default=None, torchrun=True)
    rdzv_backend: str | None = option(TEXT, "NAME", default=None, torchrun=True)
    rdzv_endpoint: str | None = option(TEXT, "HOST:PORT", default=None, torchrun=True)
    rdzv_id: str | None = option(TEXT, "ID", default=None, torchrun=True)
    rdzv_conf: str | None = option(TEXT, "K=V,...", default=None, torchrun=True)
    # The grace after a signal, and not after a failure.
    shutdown_timeout: float | None = option(seconds(zero=True), "S", default=None, torchrun=True)

    # In a job of rankrun submit, SIGUSR1 is the warning that it asked Slurm for, and must kill nothing.
    submitted: bool = option(SWITCH, default=False, init=False)

    @property
    def grace_after_failure(self) -> float:
        return 30.0 if self.grace is None else self.grace

    @property
    def grace_after_signal(self) -> float:
        return self.grace_after_failure if self.shutdown_timeout is None else self.shutdown_timeout

    if TYPE_CHECKING:

        def _replace(self, **changes: object) -> Self: ...


def flag(name: str) -> str:
    """Spells the name of an option as its flag."""
    return "-n" if name == "n" else "--" + name.replace("_", "-")
