"""Runs a command line from another machine: --on.

A job of one rank takes rankrun and the project there, as any job would. The command then gets a login of its
own, since an agent ends or adopts whatever its ranks leave behind.
"""

import contextlib
import os
import shlex
import signal
import sys
import time
from typing import Any, NamedTuple

from rankrun._base.errors import StartError, UsageError, working_folder
from rankrun._cli import fetch, parser
from rankrun._cli.away import fetching
from rankrun._cli.away.calling import Caller, Unreachable
from rankrun._cli.away.messages import SERVE, Errand, JobBegan, Landing
from rankrun._cli.away.words import hide_env_values, syntax_of, with_search_paths
from rankrun._cli.live import commands
from rankrun._driver.api import Job, JobSpec, RankPool
from rankrun._environ import job_variables
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._model.program import Program
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun._records import away
from rankrun._records.away import AwayJob
from rankrun._records.run_id import new_run_id
from rankrun._shipping.checkout import CheckoutProbe
from rankrun._shipping.root import is_within, project_root
from rankrun._wire.codec import decode

_ARRIVAL = "rankrun._cli.away.arrival:land"
_SHIPPING = ("ship", "clean_env", "node_timeout")
_FILES = ("envfile", "hostfile", "pod_template")
# With any of these the ranks run elsewhere again, and the host need not have what they need.
_FURTHER = ("hosts", "hostfile", "via", "image")
_LEAVING = (signal.SIGTERM, signal.SIGHUP)  # what a machine sends as it shuts down, or a terminal closes


class OtherMachine(NamedTuple):
    """Says how a machine is reached."""

    name: str  # for messages
    shell: list[str]  # words that run one more word as a shell command there, with its streams
    plan: Plan  # of the job that takes the project there, with one rank
    options: Options  # likewise
    variables: bool = True  # this process's go there too


def run_on_host(host: str, words: list[str]) -> int:
    """Runs the words from a host that ssh reaches."""
    if words[0] == "fetch" and fetching.meant_by(words[1:]):  # as with --profile: the files are wanted here
        return fetching.main(words[1:])
    subcommand, syntax = syntax_of(words)
    values = syntax.split(words[len(subcommand) :])[0] if syntax else {"ship": "never"}
    keys = _SHIPPING if any(key in values for key in _FURTHER) else (*_SHIPPING, "python", "envfile")
    options = checked(Options()._replace(**{key: values[key] for key in keys if key in values}))
    try:
        plan = make_plan(options._replace(hosts=host), {})
    except UsageError:
        plan = None
    if not plan or [(node.host, node.ranks) for node in plan.nodes] != [(host, [0])]:
        raise UsageError(f"--on takes one host as ssh knows it, such as login or me@login, not {host!r}.")
    ssh = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", host]
    machine = OtherMachine(host, ["/bin/sh", "-c"] if host == "localhost" else ssh, plan, options)
    if shown_here := {"top": commands.top, "report": commands.report}.get(words[0]):
        return shown_here(words[1:], lambda rest: run_on(machine, [words[0], *rest]))
    return run_on(machine, words)


def run_on(machine: OtherMachine, words: list[str]) -> int:
    """Runs a command line there, and returns its exit status."""
    subcommand, syntax = syntax_of(words)
    values, rest = syntax.split(words[len(subcommand) :]) if syntax else ({}, [])
    if not subcommand:
        parser.command_of(values, rest, {})  # its mistakes need no journey
    hide_env_values()
    key = new_run_id()
    folder = working_folder() if syntax else os.sep
    with contextlib.closing(CheckoutProbe(folder if syntax else None)) as probe:
        landing = _land(_with_named_files(machine, values, rest), words, key, folder)
    is_job = not subcommand and not values.get("dry_run")
    errand = Errand(
        "command" if not is_job else "detach" if values.get("detach") else "start",
        landing.words,
        key,
        away.came_by,
        landing.folder if syntax else "",
        _variables(landing, machine),
        terminal=os.isatty(1),
        one_file=os.path.sameopenfile(1, 2),
        commit=probe.found.commit,
        dirty=probe.found.dirty,
    )
    return _Commission(machine.name, _route(machine, landing), errand, values).run()


class _Commission:
    """Sees one errand through, keeps the way to the job that it begins, and fetches if that has ended."""

    def __init__(self, place: str, route: list[str], errand: Errand, values: dict[str, Any]) -> None:
        self._place, self._route, self._errand, self._values = place, route, errand, values
        self._job: AwayJob | None = None
        self._caller = Caller(place, route, began=self._remember)

    def run(self) -> int:
        for number in _LEAVING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        try:
            status = self._call()
        except BaseException as error:
            if self._job:
                id = self._job.id
                advice = f"`rankrun logs -f {id}`, `stop {id}` and `fetch {id}` reach it."
                note = f"job {id} may still be running on {self._place}. {advice}"
                if isinstance(error, Unreachable):
                    raise Unreachable(f"{error}\nrankrun: {note}") from None
                with contextlib.suppress(OSError):  # the terminal may be gone
                    print(f"rankrun: {note}", file=sys.stderr)
            elif isinstance(error, Unreachable) and self._errand.folder:
                advice = f"If a job began all the same, `rankrun --on {self._place} ps` lists it."
                raise Unreachable(f"{error}\n{advice}") from None
            raise
        waited = self._errand.action == "start" or self._values.get("wait")
        if self._job and not waited and not status:
            return 0
        if self._job:
            self._job.mark_over(self._caller.ending)
        if self._job and not self._values.get("fetch", True) and fetch.is_pending(self._errand.key):
            advice = f"`rankrun fetch {self._job.id}` brings it"
            print(f"rankrun: what the job wrote is on {self._place}. {advice}.", file=sys.stderr)
            return status
        failed = fetching.fetch_quietly(self._errand.key)
        return status or failed

    def _call(self) -> int:
        caller, errand = self._caller, self._errand
        if errand.action == "command":
            return caller.call(errand)
        attending = Errand("attend", [], errand.key, errand.came_by)
        with caller.passing_on_interrupts():
            return caller.persist(
                errand, lambda: attending if self._job and errand.action == "start" else None
            )

    def _remember(self, began: JobBegan) -> None:
        if self._job:
            return
        self._job = AwayJob(
            self._errand.key, began.id, began.kind, began.command, time.time(), self._place, self._route
        )
        try:
            self._job.save()
        except OSError as error:
            advice = f"Reach it with `rankrun --on {self._place} logs {began.id}` and the like."
            print(f"rankrun: cannot keep a record of the job ({error.strerror}). {advice}", file=sys.stderr)
        away.prune_away(lambda job: fetch.is_pending(job.key))


def _with_named_files(machine: OtherMachine, values: dict[str, Any], rest: list[str]) -> OtherMachine:
    """Adds the project's files that the command itself will read there, since git may ignore them."""
    is_script = values.keys().isdisjoint(("c", "module", "no_python"))
    program = [word for word in rest[:1] if is_script or ("no_python" in values and os.sep in word)]
    named = [*program, *(values[key] for key in _FILES if key in values)]
    root = project_root(os.path.realpath(working_folder())) if named else ""
    files = [path for path in named if os.path.isfile(path) and is_within(os.path.realpath(path), root)]
    options = machine.options
    return machine._replace(
        options=checked(options._replace(ship_also=[*values.get("ship_also", ()), *files]))
    )


def _land(machine: OtherMachine, words: list[str], key: str, folder: str) -> Landing:
    # No word has a NUL, so one keeps ${local_rank} from being filled in for this rank.
    program = Program("entry", _ARRIVAL, [word.replace("${local_rank}", "${\0local_rank}") for word in words])
    options = machine.options._replace(fetch=False, leftovers="kill")
    spec = JobSpec(program, options, machine.plan, None, [], keep_logs=False, cwd=folder, run_id=key)
    spec = spec._replace(needs_copy=True)  # or there would be nothing to fetch
    said: list[Any] = []

    def listen(job: Job) -> None:
        said.extend(decode(event.payload) for event in iter(job.next, None))

    with RankPool() as pool:
        report = pool.run(spec, follow=listen).report
    if report.status != "ok" or not said:
        why = "\n".join(cause.message for cause in report.causes) or report.status
        raise StartError(f"cannot run from {machine.name}: {why}")
    landing: Landing = said[0]
    return landing._replace(words=[word.replace("\0", "") for word in landing.words])


def _variables(landing: Landing, machine: OtherMachine) -> dict[str, str]:
    """Picks from the rank's variables those that came from here, as the host has adapted them."""
    _, portable = job_variables.environment_for(landing.variables, is_local=False, clean=False)
    wanted = {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", *(os.environ if machine.variables else ())}
    picked = {name: value for name, value in portable.items() if name in wanted}
    # With PATH, this is what a site's module sets for Slurm's commands, if --envfile loads one.
    return picked | {name: value for name, value in landing.variables.items() if name == "SLURM_CONF"}


def _route(machine: OtherMachine, landing: Landing) -> list[str]:
    words = [landing.python, landing.package, SERVE]
    if machine.options.envfile:
        words = with_search_paths(landing.variables, words)
    return [*machine.shell, f"exec {shlex.join(words)}"]
