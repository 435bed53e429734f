"""Writes the two orders that start a node's ranks: Prepare, with what they share, and Start."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property

from rankrun._base.numbers import whole_number
from rankrun._driver import leftovers
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link
from rankrun._driver.node import Terms
from rankrun._driver.spec import RankCommand
from rankrun._environ import job_variables
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.ranks import RankSpec, World, rank_variables
from rankrun._transport.table import is_all_local, traits_of
from rankrun._wire import messages as m
from rankrun._wire.runtime import Installation, Runtime, VariablePolicy

_ON_THE_LOOPBACK = (None, "127.0.0.1", "localhost")
_ALL_WINDOWS = 32 << 20
_WINDOW_RANGE = (32 << 10, 1 << 20)


def hash_seed_of(context: JobContext, first: Link) -> int:
    """Returns the user's seed, or else a random one that lasts as long as the templates made with it."""
    assert first.hello
    agents = context.agents
    agents.hash_seed = agents.hash_seed or first.hello.hash_seed
    given = whole_number({**context.environ, **(context.options.env or {})}.get("PYTHONHASHSEED", ""))
    return agents.hash_seed if given is None else given


class Orders:
    """Writes them for the nodes of one attempt, and works out only once what those share."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        # Nothing outside this machine is to reach the job.
        self._alone = is_all_local(context.plan) and context.plan.master[0] in _ON_THE_LOOPBACK
        self._framework = FRAMEWORKS[context.options.framework]
        self._traits = traits_of(context.plan)
        self._is_child = self._traits.is_local and not context.options.image  # the agent is this process's
        self._inherit, self._forwarded = job_variables.environment_for(
            context.environ if self._traits.forwards_variables else {},
            is_local=self._is_child,
            clean=context.options.clean_env,
        )
        if context.spec.as_children:
            self._forwarded = dict(context.environ)
        self._observers = [observer.parts() for observer in context.spec.active_observers]
        self._slurm_tasks: dict[int, dict[str, str]] | None = None

    def prepare(self, link: Link, ranks: Sequence[RankSpec], terms: Terms, terminals: list[int]) -> m.Prepare:
        context, spec, options = self._context, self._context.spec, self._context.options
        has_rank_0 = ranks[0].rank == 0
        return m.Prepare(
            ranks=[rank.rank for rank in ranks],
            program=spec.program._replace(path=None),
            runtime=self._runtime(link, ranks, terms),
            preload=None if options.mpi_ranks else spec.preload,
            keep=terms.restarts or spec.keep_template or bool(options.keep_warm),
            address="127.0.0.1" if self._alone else "",
            ports=[terms.master_port] * has_rank_0 + [0] * (len(ranks) * self._framework.port_for_each_rank),
            terminals=terminals,
            window=min(max(_ALL_WINDOWS // terms.node_count, _WINDOW_RANGE[0]), _WINDOW_RANGE[1]),
            stdin="none" if not spec.stdin else "inherit" if self._is_child else "relay",
            observers=self._observers,
            notice=spec.notice if self._traits.is_local else max(spec.notice, options.grace_after_signal),
            restarts=terms.restarts,
            leftovers=leftovers.terms(context),
            authkey=_authkey() if spec.program.kind == "entry" else "",
            script_log=spec.script_log,
        )

    def start(self, ranks: Sequence[RankSpec], terms: Terms, world: World, interface: str) -> m.Start:
        context, spec = self._context, self._context.spec
        if self._slurm_tasks is None:
            self._slurm_tasks = self._as_slurm_tasks(terms.ranks)
        all_args, all_variables = [], []
        for rank in ranks:
            args = [word.replace("${local_rank}", str(rank.local_rank)) for word in spec.program.args]
            variables = rank_variables(rank, world) | self._slurm_tasks.get(rank.rank, {})
            variables |= {name: str(value) for name, value in self._framework.variables(rank, world).items()}
            variables |= context.observers.variables
            if context.options.framework != "torch":
                variables["RANKRUN_FRAMEWORK"] = context.options.framework
            if spec.adapt:
                args, variables = spec.adapt(rank, RankCommand(args, variables))
            spec.output.begin(rank, variables)
            all_args.append(args)
            all_variables.append(variables)
        if spec.as_children:
            return m.Start(all_args, [{} for _ in ranks], {}, unexported=all_variables)
        if self._alone:
            interface = "lo" if sys.platform == "linux" else "lo0"
        elif is_all_local(context.plan):
            interface = ""  # a master was named, so the ranks may have peers that the driver does not know
        defaults = job_variables.interface_variables(interface) if interface else {}
        return m.Start(all_args, all_variables, defaults)

    def _runtime(self, link: Link, ranks: Sequence[RankSpec], terms: Terms) -> Runtime:
        context, spec, options = self._context, self._context.spec, self._context.options
        # Ranks that iterate over a set must meet its members in one order.
        defaults = {"PYTHONHASHSEED": str(terms.hash_seed)}
        if not spec.as_children:
            defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
            defaults |= {"OMP_NUM_THREADS": "1"} if ranks[0].local_size > 1 else {}
        if spec.program.kind == "command":
            defaults["PYTHONUNBUFFERED"] = "1"  # as -u does for a script
        defaults |= self._framework.defaults(link.hello.gpus if link.hello else 0)
        forwarded = self._forwarded
        if self._traits.is_slurm_step:
            forwarded = job_variables.beyond_srun(forwarded, link.started_with)
        variables = VariablePolicy(
            defaults, self._inherit, forwarded, options.envfile, dict(options.env or {}), list(ranks[0].gpus)
        )
        # A local agent runs with -S, and so misses the hook by which Nix and its like set sys.executable.
        python = options.python or (sys.executable if self._is_child else None)
        copy, installation = context.shipper.copies.get(link), None
        if copy and python and os.sep in python:
            python = os.path.join(context.cwd, python)
        if not self._is_child and (options.image or copy or not python):
            installation = Installation(None if options.image else sys.executable, self._libraries)
        return Runtime(python, context.cwd, spec.program.path, variables, installation, copy)

    @cached_property
    def _libraries(self) -> list[str]:
        return _own_entries(self._context.spec.program.path)

    def _as_slurm_tasks(self, ranks: Sequence[RankSpec]) -> dict[int, dict[str, str]]:
        traits, environ, options = self._traits, self._context.environ, self._context.options
        allocated = "allocation" in traits.nodes_from and "SLURM_JOB_ID" in environ
        if not (traits.is_slurm_step or (allocated and not options.mpi_ranks)) or options.clean_env:
            return {}
        from rankrun._plan.slurm_tasks import task_variables

        return task_variables(ranks, environ, options)


def _authkey() -> str:
    import multiprocessing

    return multiprocessing.current_process().authkey.hex()


def _own_entries(path: list[str] | None) -> list[str]:
    """Picks the entries of a sys.path that hold this interpreter's libraries."""
    if not path:
        return []
    import site

    standard = os.path.dirname(os.__file__)
    places = (standard, *site.getsitepackages(), site.getusersitepackages())
    beside = (os.path.dirname(standard), ".zip")
    return [
        entry
        for entry in path
        if entry.startswith(places) or (os.path.dirname(entry), os.path.splitext(entry)[1]) == beside
    ]
