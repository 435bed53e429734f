"""Does what paddle.distributed.launch does for a collective test."""

import contextlib
import os
import sys
from collections.abc import Mapping
from functools import partial

from rankrun._base.errors import UsageError
from rankrun._driver.api import JobSpec, Logs, Outcome, OutputSink, RankPool
from rankrun._environ.gpus import visible_gpus
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._model.ranks import RankSpec
from rankrun._model.report import Report
from rankrun._observers.standard import standard_observers
from rankrun._plan import joining, preloading
from rankrun._plan.check import check_program
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun.compat._tails import tail

_PROXIES = ("http_proxy", "https_proxy")
_SHOWN_LINES, _SHOWN_LOGS = 50, 4


class _BadRequest(UsageError, RuntimeError):
    """A request on which Paddle's launcher would have failed, which its callers know as a RuntimeError."""


class _WorkerLogs(OutputSink):
    """Makes workerlog.N a link to each rank's log, and shows only the first worker, as Paddle does."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def open(self, logs: Logs) -> None:
        self._logs = logs

    def begin(self, rank: RankSpec, variables: dict[str, str]) -> None:
        variables.update(
            PADDLE_LOG_DIR=self._folder, PADDLE_AUTO_CLUSTER="0", POD_NAME=f"node{rank.node_rank}"
        )
        self._logs.disk.do(partial(self._link, rank))

    def prefix(self, rank: RankSpec, stream: int, usual: str) -> str | None:
        return None if rank.local_rank else ""

    def _link(self, rank: RankSpec) -> None:
        with contextlib.suppress(OSError):  # the driver warns of a folder that cannot be written
            link = _worker_log(self._folder, rank.local_rank)
            os.symlink(os.path.relpath(self._logs.path(rank.rank) or os.devnull, self._folder), f"{link}.new")
            os.replace(f"{link}.new", link)


def launch(model_file: str, env: Mapping[str, str], python: str, folder: str, limit: float) -> Outcome:
    # Callers put a worker's arguments in with its name.
    script, *args = [model_file] if os.path.exists(model_file) else model_file.split() or [""]
    program = Program("script", script, args)
    try:
        options = _options(env)._replace(timeout=limit, log_dir=folder)
        options = checked(options._replace(python=None if python == sys.executable else python))
        plan = make_plan(options, {}, stay_local=True)
        check_program(program, options, os.getcwd())
    except UsageError as error:
        raise _BadRequest(f"test failed! {error}") from None
    preload = preloading.for_program(program, options, os.getcwd())
    with RankPool() as pool:
        return pool.run(
            JobSpec(program, options, plan, preload, standard_observers(), _WorkerLogs(folder), environ={})
        )


def tails(report: Report, folder: str) -> str:
    """Gives the ends of this node's logs, with those of the ranks to blame first."""
    blamed = {rank for cause in report.causes for rank in cause.ranks}
    own = sorted((rank for rank in report.ranks if rank.log), key=lambda rank: rank.rank not in blamed)
    paths = [_worker_log(folder, rank.local_rank) for rank in own[:_SHOWN_LOGS]]
    return "".join(f"The end of {path}:\n{end}\n\n" for path in paths if (end := tail(path, _SHOWN_LINES)))


def _options(env: Mapping[str, str]) -> Options:
    kept = {
        name: value for name, value in env.items() if not name.startswith("PADDLE_") and name not in _PROXIES
    }
    gpus = len(visible_gpus(kept))
    if not gpus or kept["BACKEND"] == "gloo":
        kept["PADDLE_DISTRI_BACKEND"] = "gloo"
    options = Options(nproc_per_node=gpus or 1, env=kept, framework="paddle", leftovers="kill")
    nodes, master = env.get("PADDLE_NNODES") or 1, env.get("PADDLE_MASTER", "").removeprefix("http://")
    try:
        if joining.is_alone(options._replace(nnodes=nodes)):
            return options
    except UsageError:
        raise UsageError(f"PADDLE_NNODES must be N or MIN:MAX, each at least 1, not {nodes!r}.") from None
    host, _, port = master.rpartition(":")
    if not host or not port.isdigit() or "://" in master:
        raise UsageError(
            f"PADDLE_NNODES is {nodes}, so PADDLE_MASTER must be one node's HOST:PORT (etcd is not "
            f"supported), not {master!r}. Pass it in need_envs."
        )
    return options._replace(nnodes=nodes, rdzv_backend="c10d", rdzv_endpoint=master)


def _worker_log(folder: str, local_rank: int) -> str:
    return os.path.join(folder, f"workerlog.{local_rank}")
