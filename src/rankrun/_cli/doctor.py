"""`rankrun doctor`: tries the nodes that a job would use, and gives a cure for each problem."""

import contextlib
import json
import os
import textwrap
from collections import defaultdict

from rankrun._base.errors import UsageError
from rankrun._base.text import columns
from rankrun._cli import parser
from rankrun._driver.api import JobSpec, OutputSink, RankPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._model.program import Program
from rankrun._model.report import Cause
from rankrun._observers.standard import standard_observers
from rankrun._plan.layout import make_plan
from rankrun._transport.table import traits_of

_HELP = """\
usage: rankrun doctor [--hosts H,... | --hostfile F] [--via V] [--cmd C] [--python P] [--envfile F]

Checks the nodes that a job with these options would use, or else the Slurm allocation or this machine:
login, interpreter, versions, working folder, GPUs, the network between them, and one real all_reduce.
Exits with 1 if it finds a problem."""
_COLUMNS = ("node", "start", "python", "rankrun", "torch", "GPUs", "address", "reach", "all_reduce")
_CHECK_TIME = {"facts": None, "all_reduce": 120.0}
_NETWORK_CURE = (
    "Open the firewall between the nodes, or name the interface with --env GLOO_SOCKET_IFNAME=NAME."
)


def main(argv: list[str]) -> int:
    values, rest = parser.split(argv)
    if values.get("help"):
        print(_HELP)
        return 0
    if rest:
        raise UsageError(f"doctor runs no program, so leave out {rest[0]}. Name nodes with --hosts.")
    options = parser.options_of(values)._replace(
        leftovers="kill", mpi_ranks=False, max_restarts=0, framework="torch"
    )
    plan = make_plan(options, os.environ)
    if plan.rendezvous:
        raise UsageError("doctor starts the nodes itself. Run it once, with --hosts or in the job's script.")
    with RankPool() as pool:
        checkup = _Checkup(pool, options, plan)
        checkup.run()
    print(checkup.text())
    return 1 if checkup.problems else 0


class _Answers(OutputSink):
    """Keeps each rank's standard output, where the check prints its findings as lines of JSON."""

    captures = True

    def __init__(self) -> None:
        self.printed: dict[int, bytearray] = defaultdict(bytearray)

    def write(self, rank: int, stream: int, data: bytes) -> None:
        if stream == 1:
            self.printed[rank] += data


class _Checkup:
    """Runs each check of doctor_checks.py as a job with a rank on each node, and makes a table of them."""

    def __init__(self, pool: RankPool, options: Options, plan: Plan) -> None:
        self._pool, self._options, self._plan = pool, options, plan
        self._rows = {node.host: {"node": node.host} for node in (*plan.nodes, *plan.spares)}
        self.problems: dict[str, list[str]] = defaultdict(list)  # the hosts that have each

    def run(self) -> None:
        started = self._on_all(list(self._rows), "facts", "start")
        if not started:
            return
        first = started[0]
        for host in started:
            self._rows[host]["start"] = "ok"
            self._compare(host, first)
        fit = [host for host in started if self._rows[host].get("reach") == "ok"]
        self._on_all(
            [host for host in fit if self._rows[host]["torch"] != "none"], "all_reduce", "all_reduce"
        )

    def text(self) -> str:
        cells = [_COLUMNS, *([row.get(name, "-") for name in _COLUMNS] for row in self._rows.values())]
        lines = columns(cells)
        for problem, hosts in self.problems.items():
            first, _, more = problem.partition("\n")
            lines += ["", f"{', '.join(hosts)}: {first}", *textwrap.indent(more, "    ").splitlines()]
        return "\n".join(lines if self.problems else [*lines, "", "No problems found."])

    def _compare(self, host: str, first: str) -> None:
        row, model = self._rows[host], self._rows[first]
        if row.get("reach") == "no":
            self.problems[f"it cannot connect to {first} at {row['master']}. {_NETWORK_CURE}"].append(host)
        for name, parts in (("python", 2), ("torch", 3)):
            own, wanted = (each.get(name, "").partition("+")[0].split(".")[:parts] for each in (row, model))
            if own != wanted:
                self.problems[
                    f"its {name} is {row.get(name)}, and {first}'s is {model.get(name)}. "
                    "Install one version on all nodes, or choose the environment with --python or --envfile."
                ].append(host)

    def _on_all(self, hosts: list[str], check: str, column: str) -> list[str]:
        """Gives the hosts that pass. Those that fail are left out of the next try, so as to hide nothing."""
        while hosts and (causes := self._job(hosts, check)):
            failed = set()
            for cause in causes:
                blamed = [hosts[rank] for rank in cause.ranks] or hosts
                self.problems[_problem(cause, check)] += blamed
                failed.update(blamed)
            for host in failed:
                self._rows[host][column] = "failed"
            hosts = [host for host in hosts if host not in failed]
        return hosts

    def _job(self, hosts: list[str], check: str) -> list[Cause]:
        """Adds the check's findings to the rows, and gives the causes if it failed."""
        program = Program("code", f"from rankrun._cli.doctor_checks import report; report({check!r})", [])
        answers = _Answers()
        plan = Plan(self._plan.via, self._plan.why, numbered((host, 1, ()) for host in hosts))
        options = self._options._replace(timeout=self._options.timeout or _CHECK_TIME[check])
        spec = JobSpec(program, options, plan, None, standard_observers(), answers, keep_logs=False)
        report = self._pool.run(spec).report
        if report.status == "interrupted":
            raise KeyboardInterrupt
        for rank, data in answers.printed.items():
            row = self._rows[hosts[rank]]
            for line in data.splitlines():
                with contextlib.suppress(ValueError, TypeError):  # the environment's own noise
                    row.update(json.loads(line))
            if traits_of(plan).agent_names_host:
                row["node"] = row.get("host", row["node"])
        return [] if report.status == "ok" else report.causes or [Cause([], "", report.status, "", "unknown")]


def _problem(cause: Cause, check: str) -> str:
    if cause.kind in ("start", "node_lost"):
        return cause.message
    what = "all_reduce" if check == "all_reduce" else "the check"
    if cause.message.startswith(("ImportError", "ModuleNotFoundError", "OSError")) or check != "all_reduce":
        return f"{what} failed. Repair the Python environment there.\n{cause.message}"
    return f"{what} failed. {_NETWORK_CURE}\n{cause.message}"
