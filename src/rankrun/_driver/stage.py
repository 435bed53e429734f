"""This rankrun's own ranks in one attempt: the orders that start them, their output and their input."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from rankrun._base.numbers import whole_number
from rankrun._driver import leftovers
from rankrun._driver.context import Setting
from rankrun._driver.link import Link
from rankrun._environ import job_variables
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.program import Warmth
from rankrun._model.ranks import Seat, World, rank_variables
from rankrun._wire import messages as m

if TYPE_CHECKING:
    from rankrun._driver.stdin import Relay

_ON_THE_LOOPBACK = (None, "127.0.0.1", "localhost")
_ALL_WINDOWS = 32 << 20
_WINDOW_RANGE = (32 << 10, 1 << 20)


def hash_seed_of(setting: Setting, first: Link) -> int:
    """The user's, or else a random one that lasts as long as the templates that are made with it."""
    assert first.hello
    fleet = setting.fleet
    fleet.hash_seed = fleet.hash_seed or first.hello.hash_seed
    given = whole_number({**setting.environ, **(setting.options.env or {})}.get("PYTHONHASHSEED", ""))
    return fleet.hash_seed if given is None else given


class Stage:
    def __init__(self, setting: Setting, node_count: int, *, restarts: bool) -> None:
        self._setting, self._restarts = setting, restarts
        self._keep = restarts or setting.work.keep or bool(setting.options.keep_warm)
        # Nothing outside this machine is to reach the job.
        self._alone = setting.plan.via == "local" and setting.plan.master[0] in _ON_THE_LOOPBACK
        self._window = min(max(_ALL_WINDOWS // node_count, _WINDOW_RANGE[0]), _WINDOW_RANGE[1])
        self._framework = FRAMEWORKS[setting.options.framework]
        self._here = setting.plan.via in ("local", "join")
        self._inherit, self._forwarded = job_variables.environment_for(
            "local" if self._here else setting.plan.via, setting.environ, setting.options.clean_env
        )
        self._seats: dict[Link, Sequence[Seat]] = {}
        self._labels: dict[tuple[int, int], bytes | None] = {}
        self._owed: dict[Link, int] = {}
        self._syncs: list[tuple[set[Link], Callable[[], object]]] = []
        self._told = [setting.work.tell] if setting.work.tell else []
        self._started: set[Link] = set()
        self._left: set[Link] = set()
        self._noticed: set[str] = set()
        self.stdin: Relay | None = None

    def prepare(self, link: Link, seats: Sequence[Seat], master_port: int, hash_seed: int) -> None:
        setting, work, options = self._setting, self._setting.work, self._setting.options
        self._seats[link] = seats
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        # Ranks that iterate over a set must meet its members in one order.
        defaults["PYTHONHASHSEED"] = str(hash_seed)
        if seats[0].local_size > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if work.program.kind == "command":
            defaults["PYTHONUNBUFFERED"] = "1"  # as -u does for a script
        defaults |= self._framework.defaults(link.hello.gpus if link.hello else 0)
        forwarded = self._forwarded
        if setting.plan.via == "slurm":
            forwarded = job_variables.beyond_srun(forwarded, link.started_with)
        has_rank_0 = seats[0].rank == 0
        order = m.Prepare(
            ranks=[seat.rank for seat in seats],
            program=work.program,
            python=options.python or sys.executable,
            cwd=setting.cwd,
            environment=m.Environment(
                defaults,
                self._inherit,
                forwarded,
                options.envfile,
                dict(options.env or {}),
                list(seats[0].gpus),
            ),
            warmth=Warmth([]) if options.mpi_ranks else work.warmth,
            keep=self._keep,
            address="127.0.0.1" if self._alone else "",
            ports=[master_port] * has_rank_0 + [0] * (len(seats) * self._framework.port_for_each_rank),
            terminals=[self._columns(seats[-1], stream) for stream in (1, 2)],
            window=self._window,
            stdin="none" if not work.stdin else "inherit" if self._here else "relay",
            notice=work.notice,
            restarts=self._restarts,
            leftovers=leftovers.terms(setting),
        )
        link.send(order)

    def start(self, link: Link, world: World, interface: str, extra: dict[str, str] | None = None) -> None:
        setting, work, seats = self._setting, self._setting.work, self._seats[link]
        all_args, all_variables = [], []
        for seat in seats:
            args = [word.replace("${local_rank}", str(seat.local_rank)) for word in work.program.args]
            variables = rank_variables(seat, world) | (extra or {})
            variables |= self._slurm_tasks.get(seat.rank, {})
            variables |= {name: str(value) for name, value in self._framework.variables(seat, world).items()}
            if setting.options.framework != "torch":
                variables["RANKRUN_FRAMEWORK"] = setting.options.framework
            if work.adapt:
                work.adapt(seat, args, variables)
            all_args.append(args)
            all_variables.append(variables)
            self._labels |= {(seat.rank, stream): self._label(seat, stream) for stream in (1, 2)}
            if any(self._labels[seat.rank, stream] is None for stream in (1, 2)):
                setting.logs.keep_whole(seat.rank)
        if self._alone:
            interface = "lo" if sys.platform == "linux" else "lo0"
        elif setting.plan.via == "local":
            interface = ""  # a master was named, so the ranks may have peers that the driver does not know
        defaults = job_variables.interface_variables(interface) if interface else {}
        # The ranks' folders must be there first.
        setting.logs.disk.when_done(
            partial(self._send_start, link, m.Start(all_args, all_variables, defaults))
        )

    def _send_start(self, link: Link, start: m.Start) -> None:
        if link in self._left:
            return
        setting, work, seats = self._setting, self._setting.work, self._seats[link]
        link.send(start)
        self._started.add(link)
        for data, payload in self._told:
            link.send(m.Tell(data), payload, bulk=True)
        if work.stdin and not self._here and seats[0].rank == 0:
            from rankrun._driver.stdin import Relay

            self.stdin = Relay(setting.loop, link)

    def open_logs(self) -> None:
        self._setting.logs.begin([seat.rank for seats in self._seats.values() for seat in seats])

    def tell(self, data: object, payload: bytes) -> None:
        if len(self._started) < len(self._seats) or not self._seats:
            self._told.append((data, payload))
        for link in self._started:
            link.send(m.Tell(data), payload, bulk=True)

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
                self._setting.console.when_room(partial(self._setting.logs.disk.when_room, credit))
        elif isinstance(message, m.Said):
            self._setting.on_said(message, payload)
        elif isinstance(message, m.Notice):
            if message.text not in self._noticed:
                self._noticed.add(message.text)
                self._setting.note(f"{link.host}: {message.text}")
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
        setting = self._setting
        setting.logs.write(rank, data)
        if setting.work.sink:
            setting.work.sink(rank, stream, data)
        if (label := self._labels.get((rank, stream))) is not None:
            setting.console.show(rank, stream, label, data)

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
        via, environ, options = self._setting.plan.via, self._setting.environ, self._setting.options
        allocated = via == "slurm" or (via == "mpi" and "SLURM_JOB_ID" in environ and not options.mpi_ranks)
        if not allocated or options.clean_env:
            return {}
        from rankrun._plan.slurm_tasks import task_variables

        return task_variables((seat for seats in self._seats.values() for seat in seats), environ, options)

    def _observe(self, link: Link, message: m.Message) -> None:
        if isinstance(message, m.Failed):
            # The console gets it once, in the report. The rank's own log should still be whole.
            text = message.traceback.encode(errors="backslashreplace")
            self._setting.logs.write(message.rank, text)
            if self._setting.work.on_traceback and message.kind == "exception":
                self._setting.work.on_traceback(message.rank, text)
        elif isinstance(message, m.Ready) and message.note and message.note not in self._setting.notes:
            self._setting.notes.append(message.note)
            if message.note.partition(" ")[0] in self._setting.options.preload:
                self._setting.note(message.note)
        elif isinstance(message, m.Closed) and message.left:
            leftovers.hand_over(self._setting, link, [seat.rank for seat in self._seats[link]], message.left)
        elif isinstance(message, m.Closed) and message.survivors:
            pids = ", ".join(map(str, message.survivors[:8]))
            self._setting.note(
                f"processes {pids} on {link.host} outlive SIGKILL; they are stuck in the kernel"
            )

    def _columns(self, seat: Seat, stream: int) -> int:
        """Less the label, or a bar of the full width would wrap and take a new row at each update."""
        columns = 0 if self._setting.work.sink else self._setting.console.terminals[stream - 1]
        return columns and max(1, columns - len(self._label(seat, stream) or b""))

    def _label(self, seat: Seat, stream: int) -> bytes | None:
        work, label = self._setting.work, self._setting.options.label
        if work.view or work.sink:
            prefix = work.view(seat, stream) if work.view else None
            return None if prefix is None else prefix.encode(errors="surrogateescape")
        if label is None:
            label = bool(self._setting.console.terminals[stream - 1])
        return b"[rank %d] " % seat.rank if label else b""

    def _synced(self, link: Link | None) -> None:
        if link:
            next((waiting for waiting, _ in self._syncs if link in waiting), set()).discard(link)
        while self._syncs and not self._syncs[0][0]:
            self._syncs.pop(0)[1]()
