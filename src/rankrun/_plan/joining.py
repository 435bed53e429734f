"""Makes the plan of a rankrun that runs only its own node's ranks, and joins the other nodes' rankruns.

That is how torchrun is started, and how srun or mpirun start rankrun. The plan has the local transport,
and a Rendezvous.
"""

import os
from collections.abc import Callable, Mapping

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._model.options import Options
from rankrun._model.plan import MAX_RANKS, NodeSpec, Plan, Rendezvous

_STATIC_PORT, _C10D_PORT = 29500, 29400
_LIMITS = {"timeout": "join_limit", "join_timeout": "join_limit", "last_call_timeout": "last_call"}
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_TASK_MARKS = ("SLURM_STEP_ID", "SLURM_STEPID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def is_asked(options: Options) -> bool:
    given = (options.nnodes, options.node_rank, options.rdzv_backend, options.rdzv_endpoint, options.rdzv_id)
    return any(value is not None for value in (*given, options.rdzv_conf))


def is_alone(options: Options) -> bool:
    return node_range(options)[1] == 1


def node_range(options: Options) -> tuple[int, int]:
    words = str(1 if options.nnodes is None else options.nnodes).split(":")
    least, most = whole_number(words[0].strip()), whole_number(words[-1].strip())
    if len(words) > 2 or not least or not most or most > MAX_RANKS:
        raise UsageError(f"--nnodes must be N or MIN:MAX, each at least 1, not {options.nnodes!r}.")
    if least > most:
        raise UsageError(f"--nnodes {options.nnodes} has its MIN above its MAX. Write {most}:{least}.")
    return least, most


def with_limits(plan: Plan, options: Options) -> Plan:
    """Takes the times to wait for nodes from --rdzv-conf and --start-timeout."""
    for key, text in settings(options.rdzv_conf).items():
        if key in _LIMITS:
            try:
                seconds = float(text)
            except ValueError:
                seconds = -1
            if not seconds >= 0:
                raise UsageError(f"--rdzv-conf {key} must be a number of seconds, not {text!r}.")
            plan = (
                plan._replace(join_limit=seconds)
                if _LIMITS[key] == "join_limit"
                else plan._replace(last_call=seconds)
            )
    return plan._replace(join_limit=options.start_timeout or plan.join_limit)


def by_flags(options: Options, here: Plan) -> Plan:
    """Adds the rendezvous that torchrun's flags ask for to `here`, which has this node's ranks."""
    least, most = node_range(options)
    backend = options.rdzv_backend or "static"
    if backend not in ("static", "c10d") and not (most == 1 and backend in ("etcd", "etcd-v2")):
        raise UsageError(
            f"--rdzv-backend {backend} is not supported. Use c10d or static; neither needs a server."
        )
    static = backend == "static"
    if static and (options.node_rank or 0) >= most:
        raise UsageError(f"--node-rank {options.node_rank} must be below --nnodes, which is {most}.")
    here = with_limits(here._replace(join_limit=900.0 if static else 600.0), options)
    if most == 1:
        return here._replace(why="torchrun's flags ask for one node")
    if not static and settings(options.rdzv_conf).get("store_type", "tcp").lower() != "tcp":
        raise UsageError("--rdzv-conf store_type must be tcp, since nodes meet at --rdzv-endpoint HOST:PORT.")
    if options.n is not None:
        raise UsageError(
            "-n counts the ranks of all nodes, which this one cannot know. Give --nproc-per-node."
        )
    if options.rdzv_endpoint:
        host, port = endpoint(options.rdzv_endpoint, None if static else _C10D_PORT)
    elif static:
        host, port = options.master_addr or "127.0.0.1", options.master_port or _STATIC_PORT
    else:
        host, port = "localhost", _C10D_PORT
    if not port:
        raise UsageError("the nodes need a port that they agree on. Write --rdzv-endpoint HOST:PORT.")
    node_rank = options.node_rank or 0 if static else None
    leads = node_rank == 0 if static else is_host(options.rdzv_conf)
    rendezvous = Rendezvous(host, port, leads, node_rank, options.rdzv_id or "none")
    why = f"torchrun's flags ask to join the other nodes at {host}:{port}"
    return here._replace(why=why, least=least, most=most, rendezvous=rendezvous)


def by_launcher(
    options: Options, env: Mapping[str, str], local: Callable[[Options, Mapping[str, str], str], Plan]
) -> Plan | None:
    """Plans for a task of srun or mpirun, if this is one. It is a rank, or with --nproc-per-node a node."""
    if not any(name in env for name in _TASK_MARKS):
        return None
    from rankrun._environ import ancestry
    from rankrun._environ.placement import placement_from

    place = placement_from(env, ancestry.ancestors())
    if place.launcher is None:
        return None
    tasks = place.world_size
    why = f"this is task {place.rank} of {tasks} under {place.launcher}"
    if tasks == 1:
        return local(options, env, why)
    if options.n not in (None, tasks) and options.nproc_per_node is None:
        raise UsageError(
            f"-n {options.n} disagrees with the {tasks} tasks of {place.launcher}, which are one rank each. "
            "Leave out -n, or give --nproc-per-node to make each task a node."
        )
    placed = options.nproc_per_node is None
    plan = local(options._replace(n=None), env, why)
    if placed:
        plan = plan._replace(nodes=[NodeSpec(os.uname().nodename, [place.rank], -1)])
    host, port = options.master_addr or place.master_addr, options.master_port or place.master_port
    name = (
        f"{env.get('SLURM_JOB_ID', '')}.{env.get('SLURM_STEP_ID', '')}"
        if place.launcher == "slurm"
        else "none"
    )
    rendezvous = Rendezvous(
        host if port else None, port or 0, place.rank == 0, place.rank, name, placed, reopens=False
    )
    return with_limits(plan._replace(least=tasks, most=tasks, rendezvous=rendezvous), options)


def master_of(options: Options) -> tuple[str | None, int]:
    """Returns the ranks' MASTER_ADDR and MASTER_PORT, as far as the flags fix them."""
    if (options.rdzv_backend or "static") != "static":
        return options.local_addr, 0
    if options.rdzv_endpoint:
        host, port = endpoint(options.rdzv_endpoint, None)
        return host, port or 0
    return options.master_addr, options.master_port or 0


def endpoint(text: str, default_port: int | None) -> tuple[str, int | None]:
    host, colon, port = text.strip().rpartition(":")
    if not colon or text.strip().endswith("]"):
        return text.strip().strip("[]"), default_port
    number = whole_number(port)
    if not host or number is None or number > 65535:
        raise UsageError(f"--rdzv-endpoint must be HOST or HOST:PORT, not {text!r}.")
    return host.strip("[]"), number


def is_host(conf: str | None) -> bool | None:
    """Tells whether --rdzv-conf says that this node leads, if it says either."""
    text = settings(conf).get("is_host")
    if text and text.lower() not in (*_YES, *_NO):
        raise UsageError(f"--rdzv-conf is_host must be true or false, not {text!r}.")
    return None if text is None else text.lower() in _YES


def settings(conf: str | None) -> dict[str, str]:
    """Reads --rdzv-conf. Any key is allowed, as in torchrun, where most tune a store that is absent here."""
    found = {}
    for item in filter(str.strip, (conf or "").split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf must have the form KEY=VALUE,KEY=VALUE, not {item!r}.")
        found[key] = value
    return found
