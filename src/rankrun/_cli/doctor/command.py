"""`rankrun doctor`: tries the nodes that a job would use, and gives a cure for each problem."""

import contextlib
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.doctor import layout
from rankrun._cli.doctor.findings import NETWORK_CURE, Problem, problems_of
from rankrun._cli.doctor.rounds import Equipment, Examination
from rankrun._cli.doctor.trials import TesterReady, Trial, TrialResult, TrialRound
from rankrun._driver.api import Job, JobSpec, OutputSink, RankPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._model.program import Program
from rankrun._model.report import Cause
from rankrun._observers.inspect.driver import INSPECT
from rankrun._plan.layout import make_plan
from rankrun._transport.table import traits_of

_HELP = """\
usage: rankrun doctor [--hosts H,... | --hostfile F] [--via V] [--cmd C] [--python P] [--envfile F]
                      [--env K=V] [--hang-timeout S] [--json]

Checks the nodes that a job with these options would use, or else the Slurm allocation or this machine:
login, interpreter, versions, working folder, each GPU, and the links within and between the nodes.
A link that makes no progress for --hang-timeout seconds (30) is broken. --json lists every link.
Exits with 1 if it finds a problem."""
_FACTS = Program("code", "from rankrun._cli.doctor.facts import report; report()", [])
_TESTER = Program("entry", "rankrun._cli.doctor.tester:serve", [])
_STEP_TIME = 30.0
_LOADING_TIME = 300.0  # for torch, from a file server


def main(argv: list[str]) -> int:
    values, rest = parser.split(argv)
    if values.get("help"):
        print(_HELP)
        return 0
    if rest:
        raise UsageError(f"doctor runs no program, so leave out {rest[0]}. Name nodes with --hosts.")
    show = layout.as_json if values.pop("json", None) else layout.as_text
    options = parser.options_of(values)._replace(
        leftovers="kill", mpi_ranks=False, max_restarts=0, framework="torch", inject=()
    )
    plan = make_plan(options, os.environ)
    if plan.rendezvous:
        raise UsageError("doctor starts the nodes itself. Run it once, with --hosts or in the job's script.")
    with RankPool() as pool:
        checkup = _Checkup(pool, options, plan)
        checkup.run()
    print(show(checkup.rows, checkup.problems, checkup.exam, checkup.examined))
    return 1 if checkup.problems else 0


class _Answers(OutputSink):
    """Keeps each rank's standard output, where the facts are printed as a line of JSON."""

    captures = True

    def __init__(self) -> None:
        self.printed: dict[int, bytearray] = defaultdict(bytearray)

    def write(self, rank: int, stream: int, data: bytes) -> None:
        if stream == 1:
            self.printed[rank] += data


class _TestersGone(Exception):
    """Their job has ended early, and its report says why."""


class _Testers:
    """Talks to the job that has a tester on each node."""

    def __init__(self, job: Job, count: int, options: Options) -> None:
        self._job, self._count, self._options, self._round = job, count, options, 0

    def answers(self, seconds: float) -> list[Any]:
        if not self._options.timeout:
            self._job.limit(seconds)
        said: dict[int, Any] = {}
        while len(said) < self._count:
            if not (event := self._job.next()):
                raise _TestersGone
            said[event.rank] = event.body
        return [said[rank] for rank in range(self._count)]

    def play(self, trials: list[Trial], patience: int) -> list[TrialResult]:
        """A trial's result is its first failure, which any other followed, or else its speed."""
        self._round += 1
        limit = patience * (self._options.hang_timeout or _STEP_TIME)
        if sys.stderr.isatty():
            print(
                f"\rrankrun: trying GPUs and links, round {self._round}", end="", file=sys.stderr, flush=True
            )
        self._job.tell(TrialRound(self._round, trials, limit))
        results: list[list[TrialResult]] = [[] for _ in trials]
        for answer in self.answers(_LOADING_TIME + 10 * limit):
            for place, result in answer.results:
                results[place].append(result)
        return [min(ends, key=lambda result: (not result.error, result.after)) for ends in results]

    def dismiss(self) -> None:
        if self._round and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._job.tell(TrialRound(0, [], 0))


class _Checkup:
    """Runs the two jobs, and keeps a row for each node and the problems."""

    def __init__(self, pool: RankPool, options: Options, plan: Plan) -> None:
        self._pool, self._options, self._plan = pool, options, plan
        self._chosen = {node.host: node.gpus for node in (*plan.nodes, *plan.spares)}
        self.rows = {host: {"node": host} for host in self._chosen}
        self.problems: list[Problem] = []
        self.exam = Examination([], lambda *_: [])
        self.examined: list[str] = []
        self._ready: list[TesterReady] = []

    def run(self) -> None:
        started = self._on_all(list(self.rows), self._gather_facts, "start")
        for host in started:
            self.rows[host]["start"] = "ok"
            self._compare(host, started[0])
        fit = [host for host in started if self.rows[host].get("reach") == "ok"]
        fit = [host for host in fit if self.rows[host]["torch"] != "none"]
        if examined := self._on_all(fit, self._examine, "all_reduce"):
            self._judge(examined)
        # From here on a node goes by the name that its row shows, which under a queue only the node knew.
        if len({row["node"] for row in self.rows.values()}) == len(self.rows):
            self.rows = {row["node"]: row for row in self.rows.values()}

    def _add(self, host: str, text: str) -> None:
        first, _, detail = text.partition("\n")
        name = self.rows[host]["node"]
        self.problems.append(Problem(name, first, detail, [name]))

    def _compare(self, host: str, first: str) -> None:
        row, model = self.rows[host], self.rows[first]
        if row.get("reach") == "no":
            self._add(host, f"it cannot connect to {first} at {row['master']}. {NETWORK_CURE}")
        for name, parts in (("python", 2), ("torch", 3)):
            own, wanted = (each.get(name, "").partition("+")[0].split(".")[:parts] for each in (row, model))
            if own != wanted:
                self._add(
                    host,
                    f"its {name} is {row.get(name)}, and {first}'s is {model.get(name)}. "
                    "Install one version on all nodes, or choose the environment with --python or --envfile.",
                )

    def _judge(self, hosts: list[str]) -> None:
        self.examined = [self.rows[host]["node"] for host in hosts]
        [(usual, nodes)] = Counter(ready.gpus for ready in self._ready).most_common(1)
        for host, ready in zip(hosts, self._ready, strict=True):
            row = self.rows[host]
            if ready.error or ready.gpus < int(row["GPUs"]):
                self._add(
                    host,
                    f"torch's NCCL can use {ready.gpus} of its {row['GPUs']} GPUs. Check the driver with "
                    f"nvidia-smi, and that torch is not a CPU build.\n{ready.error}",
                )
            elif max(self._chosen[host], default=-1) >= ready.gpus:
                self._add(host, f"it has {ready.gpus} GPUs, which count from 0. Give lower numbers in gpus=.")
            elif 0 < ready.gpus < usual and 2 * nodes > len(hosts) and not self._chosen[host]:
                self._add(
                    host, f"it has {ready.gpus} GPUs, and most nodes have {usual}. See nvidia-smi there."
                )
            row["GPUs"] = str(max(ready.gpus, int(row["GPUs"])))
        for ends, tried in reversed(self.exam.together.items()):  # nccl's result stands, where there are two
            backend = ("gloo" if ends[0].gpu is None else "nccl") + ", alone" * (len(ends) == 1)
            word = "failed" if tried.speed is None else "see below" if tried.switch else f"ok ({backend})"
            for end in ends:
                self.rows[hosts[end.node]]["all_reduce"] = word
        self.problems += problems_of(self.exam, self.examined)

    def _on_all(self, hosts: list[str], check: Callable[[list[str]], list[Cause]], column: str) -> list[str]:
        """Gives the hosts that pass. Those that fail are left out of the next try, so as to hide nothing."""
        while hosts and (causes := check(hosts)):
            failed = set()
            for cause in causes:
                for host in [hosts[rank] for rank in cause.ranks] or hosts:
                    self._add(host, _problem(cause, column))
                    self.rows[host][column] = "failed"
                    failed.add(host)
            hosts = [host for host in hosts if host not in failed]
        return hosts

    def _gather_facts(self, hosts: list[str]) -> list[Cause]:
        answers = _Answers()
        causes = self._job(hosts, _FACTS, answers)
        for rank, data in answers.printed.items():
            row = self.rows[hosts[rank]]
            for line in data.splitlines():
                with contextlib.suppress(ValueError, TypeError):  # the environment's own noise
                    row.update(json.loads(line))
            if traits_of(self._plan).agent_names_host:
                row["node"] = row.get("host", row["node"])
        return causes

    def _examine(self, hosts: list[str]) -> list[Cause]:
        def follow(job: Job) -> None:
            testers = _Testers(job, len(hosts), self._options)
            with contextlib.suppress(_TestersGone):
                self._ready = testers.answers(_LOADING_TIME)
                nodes = [self._equipment(*pair) for pair in zip(hosts, self._ready, strict=True)]
                self.exam = Examination(nodes, testers.play)
                self.exam.run()
            testers.dismiss()

        if causes := self._job(hosts, _TESTER, _Answers(), follow):
            self.exam = Examination([], lambda *_: [])
        return causes

    def _equipment(self, host: str, ready: TesterReady) -> Equipment:
        chosen = self._chosen[host]
        return Equipment(tuple(gpu for gpu in range(ready.gpus) if gpu in chosen or not chosen), ready.model)

    def _job(
        self,
        hosts: list[str],
        program: Program,
        output: OutputSink,
        follow: Callable[[Job], None] | None = None,
    ) -> list[Cause]:
        """Runs the program with a rank on each host, and gives the causes if it failed."""
        plan = Plan(self._plan.via, self._plan.why, numbered((host, 1, ()) for host in hosts))
        options = self._options._replace(hang_timeout=None)
        spec = JobSpec(program, options, plan, None, [INSPECT], output, keep_logs=False)
        report = self._pool.run(spec, follow=follow).report
        if report.status == "interrupted":
            raise KeyboardInterrupt
        return [] if report.status == "ok" else report.causes or [Cause([], "", report.status, "", "unknown")]


def _problem(cause: Cause, column: str) -> str:
    if cause.kind in ("start", "node_lost"):
        return cause.message
    what = "all_reduce" if column == "all_reduce" else "the check"
    if cause.message.startswith(("ImportError", "ModuleNotFoundError", "OSError")) or column != "all_reduce":
        return f"{what} failed. Repair the Python environment there.\n{cause.message}"
    return f"{what} failed. {NETWORK_CURE}\n{cause.message}"
