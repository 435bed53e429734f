"""Turns options and a scheduler's variables into a Plan: a transport, and which rank runs on which node.

It contacts no host, so that --dry-run shows the very plan that a job would follow.
"""

import os
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._model.plan import NodeSpec, Plan, count_for, numbered
from rankrun._plan import joining
from rankrun._transport import table
from rankrun._transport.table import TRANSPORTS, traits_of


def make_plan(options: Options, env: Mapping[str, str], *, stay_local: bool = False) -> Plan:
    """Makes the plan, or raises UsageError. With `stay_local`, a scheduler's variables do not count."""
    if options.standalone and not joining.is_alone(options):
        raise UsageError(
            f"--standalone means one node, and --nnodes is {options.nnodes}. Leave out one of them."
        )
    plan = _choose(options, env, stay_local)
    if options.mpi_ranks and not (options.via or plan.rendezvous or traits_of(plan).starts_mpi_tasks):
        plan = plan._replace(via=table.FOR_MPI_RANKS, why="--mpi-ranks was given")
    if not options.standalone:
        plan = plan._replace(name=options.rdzv_id, master=joining.master_of(options))
    traits = traits_of(plan)
    if options.cmd is not None and traits.is_local:
        raise UsageError("--cmd is the command that reaches other nodes. Add --via, or leave it out.")
    if options.pod_template and not traits.runs_image:
        able = table.in_words([name for name, row in TRANSPORTS.items() if row.runs_image])
        raise UsageError(f"--pod-template describes the pods of --via {able}. Add that, or leave it out.")
    if options.keep_warm and not traits.keeps_warm:
        raise UsageError(
            f"--keep-warm cannot keep imports over {plan.via}, whose processes end with the job. "
            "Leave it out, or use ssh or an allocation of Slurm."
        )
    if options.keep_warm and traits.is_slurm_step and "SLURM_JOB_ID" not in env:
        raise UsageError("--keep-warm needs an allocation that outlasts the job. Run it inside salloc.")
    if options.inject and not (plan.rendezvous or plan.ranks_per):
        from rankrun._model.faults import check_ranks

        check_ranks(options.inject, plan.world_size)
    return _with_a_task_for_each_rank(plan) if options.mpi_ranks else plan


def _with_a_task_for_each_rank(plan: Plan) -> Plan:
    if not traits_of(plan).starts_mpi_tasks or plan.ranks_per or plan.least:
        able = table.in_words(sorted(name for name, row in TRANSPORTS.items() if row.starts_mpi_tasks))
        raise UsageError(f"--mpi-ranks needs --via {able}, and fixed numbers of nodes and ranks.")
    tasks = [
        NodeSpec(node.host, [rank], node.node_rank, node.gpus[index : index + 1])
        for node in plan.nodes
        for index, rank in enumerate(node.ranks)
    ]
    return plan._replace(nodes=sorted(tasks, key=lambda task: task.ranks))


def _choose(options: Options, env: Mapping[str, str], stay_local: bool) -> Plan:
    named = options.hosts is not None or options.hostfile is not None
    if named and (options.standalone or (options.via and "hosts" not in TRANSPORTS[options.via].nodes_from)):
        rival = f"--via {options.via}" if options.via else "--standalone"
        raise UsageError(f"{rival} takes no hosts. Leave out one or the other.")
    if options.via:
        return _by_transport(options, env, options.via, named)
    if named:
        return _named(options, table.FOR_HOSTS, "hosts were named")
    if options.standalone:
        return _local(options, env, "--standalone was given")
    if joining.is_asked(options):
        here = _local(options._replace(n=options.n if joining.is_alone(options) else None), env, "")
        return joining.by_flags(options, here)
    # Inside a rank, the launchers further out are the outer job's affair.
    looks_around = not stay_local and "TORCHELASTIC_RUN_ID" not in env
    if looks_around and (around := _from_surroundings(options, env, table.FOR_ALLOCATION)):
        return around
    return _local(options, env, "no hosts were named")


def _by_transport(options: Options, env: Mapping[str, str], via: str, named: bool) -> Plan:
    """Takes the nodes from the first of the transport's sources that has any."""
    sources, why = TRANSPORTS[via].nodes_from, f"--via {via} was given"
    if named:
        return _named(options, via, why)
    if "queue" in sources:
        return _queued(options, via, why)
    if "allocation" in sources and (around := _from_surroundings(options, env, via)):
        return around
    if "here" in sources:
        return _local(options, env, why)._replace(via=via)
    if "allocation" in sources:
        raise UsageError(
            f"--via {via} needs an allocation. Run inside sbatch or salloc, or use rankrun submit."
        )
    raise UsageError(f"--via {via} needs nodes. Name them with --hosts or --hostfile.")


def _from_surroundings(options: Options, env: Mapping[str, str], via: str) -> Plan | None:
    """Joins the other tasks of the launcher that started this process, or else lays out its allocation."""
    return joining.by_launcher(options, env, _local) or _allocated(options, env, via)


def _local(options: Options, env: Mapping[str, str], why: str) -> Plan:
    host, count = os.uname().nodename, options.nproc_per_node
    if isinstance(count, str):
        from rankrun._environ.devices import count_devices, usable_cpus

        python = None if options.image else options.python  # that one is inside the image
        devices = count_devices(count, {**env, **(options.env or {})}, python)
        count = count_for(count, devices, usable_cpus(), host)
    if count and options.n and count != options.n:
        raise UsageError(
            f"-n {options.n} and --nproc-per-node {count} disagree on one machine. Give only one of them."
        )
    return Plan(table.FOR_THIS_MACHINE, why, numbered([(host, count or options.n or 1, ())]))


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


def _queued(options: Options, via: str, why: str) -> Plan:
    from rankrun._plan.hosts import Host, place

    if TRANSPORTS[via].needs_cmd and not options.cmd:
        raise UsageError(f'--via {via} needs the queue\'s command, such as --cmd "slurm.pl --gpu 1".')
    if TRANSPORTS[via].runs_image and not (options.image or options.pod_template):
        raise UsageError(f"--via {via} needs an image with Python and your libraries. Give --image.")
    per_node, ranks_per = _per_node(options)
    count = joining.node_range(options)[1] if options.nnodes else -(-(options.n or 1) // (per_node or 1))
    hosts = place([Host(f"{via}-{index}") for index in range(count)], options.n, per_node)
    plan = Plan(via, why, numbered(hosts), ranks_per=ranks_per)
    return _elastic(plan, options) if options.nnodes else plan


def _allocated(options: Options, env: Mapping[str, str], via: str) -> Plan | None:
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
    if laid_out and TRANSPORTS[via].is_slurm_step and options.nnodes is None:
        dealt = slurm.ranks_by_host(env, [len(node.ranks) for node in nodes])
        nodes = [node._replace(ranks=ranks) for node, ranks in zip(nodes, dealt, strict=True)]
    plan = Plan(via, why, nodes, ranks_per=ranks_per)
    if options.nnodes is None:
        return plan
    if (least := joining.node_range(options)[0]) > len(plan.nodes):
        raise UsageError(f"--nnodes asks for {least} nodes, and the allocation has {len(plan.nodes)}.")
    return _elastic(plan, options)


def _per_node(options: Options) -> tuple[int | None, str | None]:
    """Returns the ranks on each node, or else the kind of device that each node is to count."""
    if not isinstance(options.nproc_per_node, str):
        return options.nproc_per_node, None
    if options.n is not None:
        raise UsageError(f"-n cannot hold with --nproc-per-node {options.nproc_per_node}. Give one of them.")
    return None, options.nproc_per_node
