"""Turns options and a scheduler's variables into a plan. Contacts no host."""

import os
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._model.plan import NodeSpec, Plan, count_for, numbered
from rankrun._plan import joining


def make_plan(options: Options, env: Mapping[str, str], *, stay_local: bool = False) -> Plan:
    """With `stay_local`, only the options can take the job off this machine."""
    if options.standalone and not joining.is_alone(options):
        raise UsageError(
            f"--standalone means one node, and --nnodes is {options.nnodes}. Leave out one of them."
        )
    plan = _choose(options, env, stay_local)
    if options.mpi_ranks and not options.via and plan.via in ("local", "ssh"):
        plan = plan._replace(via="mpi", why="--mpi-ranks was given")
    if not options.standalone:
        plan = plan._replace(name=options.rdzv_id, master=joining.master_of(options))
    if options.cmd is not None and plan.via in ("local", "join"):
        raise UsageError("--cmd is the command that reaches other nodes. Add --via, or leave it out.")
    if options.keep_warm and plan.via not in ("local", "join"):
        raise UsageError(
            f"--keep-warm keeps imports on this machine only, not over {plan.via}. Leave it out."
        )
    if not options.mpi_ranks:
        return plan
    if plan.via not in ("mpi", "slurm") or plan.ranks_per or plan.least:
        raise UsageError("--mpi-ranks needs --via mpi or slurm, and fixed numbers of nodes and ranks.")
    tasks = [
        NodeSpec(node.host, [rank], node.node_rank, node.gpus[index : index + 1])
        for node in plan.nodes
        for index, rank in enumerate(node.ranks)
    ]
    return plan._replace(nodes=sorted(tasks, key=lambda task: task.ranks))


def _choose(options: Options, env: Mapping[str, str], stay_local: bool) -> Plan:
    via, named = options.via, options.hosts is not None or options.hostfile is not None
    chosen = f"--via {via} was given"
    if named and (via in ("local", "queue") or options.standalone):
        rival = f"--via {via}" if via else "--standalone"
        raise UsageError(f"{rival} takes no hosts. Leave out one or the other.")
    if named:
        return _named(options, via or "ssh", chosen if via else "hosts were named")
    if via == "ssh":
        raise UsageError("--via ssh needs nodes. Name them with --hosts or --hostfile.")
    if via == "queue":
        return _queued(options, chosen)
    if via == "local" or (options.standalone and not via):
        return _local(options, env, chosen if via else "--standalone was given")
    if not via and joining.is_asked(options):
        here = _local(options._replace(n=options.n if joining.is_alone(options) else None), env, "")
        return joining.by_flags(options, here)
    if not via and stay_local:
        return _local(options, env, "no hosts were named")
    # Inside a rank, the launchers further out are the outer job's affair.
    nested = "TORCHELASTIC_RUN_ID" in env and not via
    if not nested and (around := joining.by_launcher(options, env, _local)):
        return around
    if not nested and (allocated := _allocated(options, env)):
        return allocated._replace(via=via or "slurm")
    if via == "slurm":
        raise UsageError(
            "--via slurm needs an allocation. Run inside sbatch or salloc, or use rankrun submit."
        )
    return _local(options, env, chosen if via else "no hosts were named")._replace(via=via or "local")


def _local(options: Options, env: Mapping[str, str], why: str) -> Plan:
    host, count = os.uname().nodename, options.nproc_per_node
    if isinstance(count, str):
        from rankrun._environ.accelerators import count_devices
        from rankrun._environ.cpus import usable_cpus

        devices = count_devices(count, {**env, **(options.env or {})}, options.python)
        count = count_for(count, devices, usable_cpus(), host)
    if count and options.n and count != options.n:
        raise UsageError(
            f"-n {options.n} and --nproc-per-node {count} disagree on one machine. Give only one of them."
        )
    return Plan("local", why, numbered([(host, count or options.n or 1, ())]))


def _named(options: Options, via: str, why: str) -> Plan:
    from rankrun._plan.hostfile import read_hostfile
    from rankrun._plan.hosts import parse_hosts, place

    hosts = read_hostfile(options.hostfile) if options.hostfile else parse_hosts(options.hosts or "")
    per_node, ranks_per = _per_node(options)
    if options.nnodes is None:
        return Plan(via, why, numbered(place(hosts, options.n, per_node)), ranks_per=ranks_per)
    least, most = joining.node_range(options)
    offered = place(hosts, None, per_node)
    if len(offered) < least:
        raise UsageError(f"--nnodes asks for {least} nodes, and there are {len(offered)}. Name more hosts.")
    if options.n is not None:
        if least != most or len(offered) > most:
            raise UsageError("-n cannot hold while the nodes may change. Give --nproc-per-node instead.")
        offered = place(hosts, options.n, per_node)
    return _elastic(Plan(via, why, numbered(offered), ranks_per=ranks_per), options)


def _elastic(plan: Plan, options: Options) -> Plan:
    least, most = joining.node_range(options)
    if least >= len(plan.nodes):
        return plan
    plan = plan._replace(nodes=plan.nodes[:most], spares=tuple(plan.nodes[most:]), least=least, most=most)
    return joining.with_limits(plan, options)


def _queued(options: Options, why: str) -> Plan:
    from rankrun._plan.hosts import Host, place

    if not options.cmd:
        raise UsageError('--via queue needs the queue\'s command, such as --cmd "slurm.pl --gpu 1".')
    per_node, ranks_per = _per_node(options)
    count = joining.node_range(options)[1] if options.nnodes else -(-(options.n or 1) // (per_node or 1))
    hosts = place([Host(f"queue-{index}") for index in range(count)], options.n, per_node)
    plan = Plan("queue", why, numbered(hosts), ranks_per=ranks_per)
    return _elastic(plan, options) if options.nnodes else plan


def _allocated(options: Options, env: Mapping[str, str]) -> Plan | None:
    if "SLURM_JOB_ID" not in env and "SLURM_JOBID" not in env:
        return None
    from rankrun._environ import slurm
    from rankrun._plan.hosts import Host, place

    allocation = slurm.allocation(env)
    if allocation is None:
        return None
    per_node, ranks_per = _per_node(options)
    # The allocation's own layout holds unless the options, or a lack of any task count, say otherwise.
    laid_out = allocation.tasks_requested and not (per_node or ranks_per)
    laid_out = laid_out and options.n in (None, sum(allocation.tasks))
    pairs = zip(allocation.hosts, allocation.tasks, strict=True)
    hosts = [Host(name, tasks if laid_out else None) for name, tasks in pairs if tasks]
    why = f"this is the {allocation.kind} of Slurm job {allocation.job_id}"
    nodes = numbered(place(hosts, options.n, per_node))
    # mpirun numbers its own tasks, and nodes that may change are numbered anew in each attempt.
    if laid_out and options.via != "mpi" and options.nnodes is None:
        dealt = slurm.ranks_by_host(env, [len(node.ranks) for node in nodes])
        nodes = [node._replace(ranks=ranks) for node, ranks in zip(nodes, dealt, strict=True)]
    plan = Plan("slurm", why, nodes, ranks_per=ranks_per)
    if options.nnodes is None:
        return plan
    if (least := joining.node_range(options)[0]) > len(plan.nodes):
        raise UsageError(f"--nnodes asks for {least} nodes, and the allocation has {len(plan.nodes)}.")
    return _elastic(plan, options)


def _per_node(options: Options) -> tuple[int | None, str | None]:
    """The count for each node, or else what each node is to count."""
    if not isinstance(options.nproc_per_node, str):
        return options.nproc_per_node, None
    if options.n is not None:
        raise UsageError(f"-n cannot hold with --nproc-per-node {options.nproc_per_node}. Give one of them.")
    return None, options.nproc_per_node
