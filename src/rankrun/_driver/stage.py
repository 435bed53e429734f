"""This rankrun's own ranks in one attempt: the orders that start them, their output and their input."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from rankrun._base.numbers import whole_number
from rankrun._driver import leftovers
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link
from rankrun._environ import job_variables
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.program import PreloadPlan
from rankrun._model.ranks import RankSpec, World, rank_variables
from rankrun._wire import messages as m

if TYPE_CHECKING:
    from rankrun._driver.stdin import StdinForwarder

_ON_THE_LOOPBACK = (None, "127.0.0.1", "localhost")
_ALL_WINDOWS = 32 << 20
_WINDOW_RANGE = (32 << 10, 1 << 20)


def hash_seed_of(context: JobContext, first: Link) -> int:
    """The user's, or else a random one that lasts as long as the templates that are made with it."""
    assert first.hello
    agents = context.agents
    agents.hash_seed = agents.hash_seed or first.hello.hash_seed
    given = whole_number({**context.environ, **(context.options.env or {})}.get("PYTHONHASHSEED", ""))
    return agents.hash_seed if given is None else given


class Stage:
    def __init__(self, context: JobContext, node_count: int, *, restarts: bool) -> None:
        self._context, self._restarts = context, restarts
        self._keep = restarts or context.spec.keep or bool(context.options.keep_warm)
        # Nothing outside this machine is to reach the job.
        self._alone = context.plan.via == "local" and context.plan.master[0] in _ON_THE_LOOPBACK
        self._window = min(max(_ALL_WINDOWS // node_count, _WINDOW_RANGE[0]), _WINDOW_RANGE[1])
        self._framework = FRAMEWORKS[context.options.framework]
        self._here = context.plan.via in ("local", "join")
        self._inherit, self._forwarded = job_variables.environment_for(
            "local" if self._here else context.plan.via, context.environ, context.options.clean_env
        )
        self._rank_specs: dict[Link, Sequence[RankSpec]] = {}
        self._labels: dict[tuple[int, int], bytes | None] = {}
        self._owed: dict[Link, int] = {}
        self._syncs: list[tuple[set[Link], Callable[[], object]]] = []
        self._told = [context.spec.tell] if context.spec.tell else []
        self._started: set[Link] = set()
        self._left: set[Link] = set()
        self._noticed: set[str] = set()
        self.stdin: StdinForwarder | None = None

    def prepare(self, link: Link, rank_specs: Sequence[RankSpec], master_port: int, hash_seed: int) -> None:
        context, spec, options = self._context, self._context.spec, self._context.options
        self._rank_specs[link] = rank_specs
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        # Ranks that iterate over a set must meet its members in one order.
        defaults["PYTHONHASHSEED"] = str(hash_seed)
        if rank_specs[0].local_size > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if spec.program.kind == "command":
            defaults["PYTHONUNBUFFERED"] = "1"  # as -u does for a script
        defaults |= self._framework.defaults(link.hello.gpus if link.hello else 0)
        forwarded = self._forwarded
        if context.plan.via == "slurm":
            forwarded = job_variables.beyond_srun(forwarded, link.started_with)
        has_rank_0 = rank_specs[0].rank == 0
        order = m.Prepare(
            ranks=[rank_spec.rank for rank_spec in rank_specs],
            program=spec.program,
            python=options.python or sys.executable,
            cwd=context.cwd,
            environment=m.Environment(
                defaults,
                self._inherit,
                forwarded,
                options.envfile,
                dict(options.env or {}),
                list(rank_specs[0].gpus),
            ),
            warmth=PreloadPlan([]) if options.mpi_ranks else spec.warmth,
            keep=self._keep,
            address="127.0.0.1" if self._alone else "",
            ports=[master_port] * has_rank_0 + [0] * (len(rank_specs) * self._framework.port_for_each_rank),
            terminals=[self._columns(rank_specs[-1], stream) for stream in (1, 2)],
            window=self._window,
            stdin="none" if not spec.stdin else "inherit" if self._here else "relay",
            notice=spec.notice,
            restarts=self._restarts,
            leftovers=leftovers.terms(context),
        )
        link.send(order)

    def start(self, link: Link, world: World, interface: str, extra: dict[str, str] | None = None) -> None:
        context, spec, rank_specs = self._context, self._context.spec, self._rank_specs[link]
        all_args, all_variables = [], []
        for rank_spec in rank_specs:
            args = [word.replace("${local_rank}", str(rank_spec.local_rank)) for word in spec.program.args]
            variables = rank_variables(rank_spec, world) | (extra or {})
            variables |= self._slurm_tasks.get(rank_spec.rank, {})
            variables |= {
                name: str(value) for name, value in self._framework.variables(rank_spec, world).items()
            }
            if context.options.framework != "torch":
                variables["RANKRUN_FRAMEWORK"] = context.options.framework
            if spec.adapt:
                spec.adapt(rank_spec, args, variables)
            all_args.append(args)
            all_variables.append(variables)
            self._labels |= {(rank_spec.rank, stream): self._label(rank_spec, stream) for stream in (1, 2)}
            if any(self._labels[rank_spec.rank, stream] is None for stream in (1, 2)):
                context.logs.keep_whole(rank_spec.rank)
        if self._alone:
            interface = "lo" if sys.platform == "linux" else "lo0"
        elif context.plan.via == "local":
            interface = ""  # a master was named, so the ranks may have peers that the driver does not know
        defaults = job_variables.interface_variables(interface) if interface else {}
        # The ranks' folders must be there first.
        context.logs.disk.when_done(
            partial(self._send_start, link, m.Start(all_args, all_variables, defaults))
        )

    def _send_start(self, link: Link, start: m.Start) -> None:
        if link in self._left:
            return
        context, spec, rank_specs = self._context, self._context.spec, self._rank_specs[link]
        link.send(start)
        self._started.add(link)
        for data, payload in self._told:
            link.send(m.ToRank(data), payload, bulk=True)
        if spec.stdin and not self._here and rank_specs[0].rank == 0:
            from rankrun._driver.stdin import StdinForwarder

            self.stdin = StdinForwarder(context.loop, link)

    def open_logs(self) -> None:
        self._context.logs.begin(
            [rank_spec.rank for rank_specs in self._rank_specs.values() for rank_spec in rank_specs]
        )

    def tell(self, data: object, payload: bytes) -> None:
        if len(self._started) < len(self._rank_specs) or not self._rank_specs:
            self._told.append((data, payload))
        for link in self._started:
            link.send(m.ToRank(data), payload, bulk=True)

    def sync(self, done: Callable[[], object]) -> None:
        self._syncs.append((set(self._started), done))
        for link in self._started:
            link.send(m.Sync())
        self._synced(None)

    def take(self, link: Link, message: m.Message, payload: bytes) -> bool:
        """Deals with a message that tells nothing of a rank's fate. False for any other."""
        if isinstance(message, m.Output):
            self.print(message.rank, message.stream, payload)
            self._owed[link] = self._owed.get(link, 0) + len(payload)
            if self._owed[link] >= self._window // 4:
                credit = partial(link.send, m.Credit(self._owed.pop(link)))
                self._context.console.when_room(partial(self._context.logs.disk.when_room, credit))
        elif isinstance(message, m.FromRank):
            self._context.on_said(message, payload)
        elif isinstance(message, m.Notice):
            if message.text not in self._noticed:
                self._noticed.add(message.text)
                self._context.note(f"{link.host}: {message.text}")
        elif isinstance(message, m.Sync):
            self._synced(link)
        elif isinstance(message, m.Credit):
            if self.stdin:
                self.stdin.taken(message.size)
        else:
            self._observe(link, message)
            return False
        return True

    def print(self, rank: int, stream: int, data: bytes) -> None:
        context = self._context
        context.logs.write(rank, data)
        if context.spec.sink:
            context.spec.sink(rank, stream, data)
        if (label := self._labels.get((rank, stream))) is not None:
            context.console.show(rank, stream, label, data)

    def left(self, link: Link) -> None:
        """Nothing more will come from this node."""
        self._started.discard(link)
        self._left.add(link)
        for waiting, _ in self._syncs:
            waiting.discard(link)
        self._synced(None)

    def close(self) -> None:
        if self.stdin:
            self.stdin.close()

    @cached_property
    def _slurm_tasks(self) -> dict[int, dict[str, str]]:
        via, environ, options = self._context.plan.via, self._context.environ, self._context.options
        allocated = via == "slurm" or (via == "mpi" and "SLURM_JOB_ID" in environ and not options.mpi_ranks)
        if not allocated or options.clean_env:
            return {}
        from rankrun._plan.slurm_tasks import task_variables

        return task_variables(
            (rank_spec for rank_specs in self._rank_specs.values() for rank_spec in rank_specs),
            environ,
            options,
        )

    def _observe(self, link: Link, message: m.Message) -> None:
        if isinstance(message, m.Failed):
            # The console gets it once, in the report. The rank's own log should still be whole.
            text = message.traceback.encode(errors="backslashreplace")
            self._context.logs.write(message.rank, text)
            if self._context.spec.on_traceback and message.kind == "exception":
                self._context.spec.on_traceback(message.rank, text)
        elif isinstance(message, m.Ready) and message.note and message.note not in self._context.notes:
            self._context.notes.append(message.note)
            if message.note.partition(" ")[0] in self._context.options.preload:
                self._context.note(message.note)
        elif isinstance(message, m.Closed) and message.left:
            leftovers.hand_over(
                self._context, link, [rank_spec.rank for rank_spec in self._rank_specs[link]], message.left
            )
        elif isinstance(message, m.Closed) and message.survivors:
            pids = ", ".join(map(str, message.survivors[:8]))
            self._context.note(
                f"processes {pids} on {link.host} outlive SIGKILL; they are stuck in the kernel"
            )

    def _columns(self, rank_spec: RankSpec, stream: int) -> int:
        """Less the label, or a bar of the full width would wrap and take a new row at each update."""
        columns = 0 if self._context.spec.sink else self._context.console.terminals[stream - 1]
        return columns and max(1, columns - len(self._label(rank_spec, stream) or b""))

    def _label(self, rank_spec: RankSpec, stream: int) -> bytes | None:
        spec, label = self._context.spec, self._context.options.label
        if spec.view or spec.sink:
            prefix = spec.view(rank_spec, stream) if spec.view else None
            return None if prefix is None else prefix.encode(errors="surrogateescape")
        if label is None:
            label = bool(self._context.console.terminals[stream - 1])
        return b"[rank %d] " % rank_spec.rank if label else b""

    def _synced(self, link: Link | None) -> None:
        if link:
            next((waiting for waiting, _ in self._syncs if link in waiting), set()).discard(link)
        while self._syncs and not self._syncs[0][0]:
            self._syncs.pop(0)[1]()
