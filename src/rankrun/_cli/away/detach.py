"""Forks a job's driver into a session of its own, with files for a console, and waits for it."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from rankrun._base.errors import StartError, UsageError, too_many_processes
from rankrun._cli import run
from rankrun._cli.away.words import hide_env_values
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.stored import stored_report
from rankrun._cli.parser import Command
from rankrun._model.plan import Plan
from rankrun._observers.inspect import client
from rankrun._observers.inspect.requests import AskRanks
from rankrun._plan.check import check_program
from rankrun._plan.layout import make_plan
from rankrun._records import holds, registry
from rankrun._records.detached import DetachedJob, prune_detached
from rankrun._transport.table import traits_of

_START_TIME = 30.0  # longer than ssh is given to connect
_QUEUED_TIME = 3.0  # for a job whose nodes come in their own time
_POLL = 0.05


def detach(command: Command, id: str) -> int:
    """Starts the job, and prints its id once its ranks run. A job that cannot start gives its own status."""
    hide_env_values()
    plan = _checked(command)
    several = plan.world_size > 1 or bool(plan.rendezvous or plan.ranks_per)
    job = _start(_labelled(command, several), id, one_file=True)
    queued = plan.rendezvous or traits_of(plan).scheduler_job == "own"
    deadline = time.monotonic() + (_QUEUED_TIME if queued else _START_TIME)
    interrupted = _pass_on_interrupts(job)
    while job.may_be_running() and (interrupted or not _has_begun(job)):
        if time.monotonic() > deadline and not interrupted:
            print(f"rankrun: no rank runs yet. `rankrun logs -f {id}` shows what follows.", file=sys.stderr)
            break
        time.sleep(_POLL)
    if interrupted or (not job.may_be_running() and _never_began(job)):
        job.show(follow=False, to=2)
        return _status_of(job)
    print(id)
    return 0


def start_attended(command: Command, id: str, *, labelled: bool, one_file: bool) -> int:
    """Starts the job for a console that is elsewhere, and attends it."""
    _checked(command)
    return attend(_start(_labelled(command, labelled), id, one_file=one_file))


def attend(job: DetachedJob) -> int:
    """Stands in for the job: shows its console, gives it Ctrl-C, and returns its status."""
    _pass_on_interrupts(job)
    job.show(follow=True)
    return _status_of(job)


def _checked(command: Command) -> Plan:
    """Finds the plain mistakes while there is nothing to clean up."""
    plan = make_plan(command.options, os.environ)
    check_program(command.program, command.options, os.getcwd())
    return plan


def _labelled(command: Command, by_default: bool) -> Command:
    label = by_default if command.options.label is None else command.options.label
    return command._replace(options=command.options._replace(label=label))


def _start(command: Command, id: str, *, one_file: bool) -> DetachedJob:
    """Returns with SIGINT blocked, so that no Ctrl-C falls between the fork and `_pass_on_interrupts`."""
    job, slot = DetachedJob(id), holds.slot_of(os.getcwd())
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        streams = job.create(one_file=one_file)
        gate, opener = os.pipe()
        if not (pid := os.fork()):
            os.close(opener)
            _drive(job, command, [gate, *streams], slot)
        job.begin(driver := registry.entry_for(id, "job", command.program.title(), pid))
        if slot:
            holds.hold(slot, driver)
        registry.announce(driver)
        os.write(opener, b"!")
    except BlockingIOError as error:
        raise StartError(too_many_processes(str(error))) from None
    except OSError as error:
        raise StartError(
            f"cannot keep the job's output in {error.filename or job.path()} ({error.strerror}). "
            "Make room there, or set XDG_STATE_HOME to a folder that has some."
        ) from None
    for fd in (gate, opener, *streams):
        os.close(fd)
    prune_detached()
    return job


def _drive(job: DetachedJob, command: Command, streams: list[int], slot: str | None) -> NoReturn:
    """Is the forked driver. Its input is a gate, which opens once the job can be found, and then ends."""
    status, report = 125, None
    try:
        os.setsid()
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
        # Whoever reads from a pipe that the caller left open would wait for the job's end.
        os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
        registry.watchers.clear()
        if os.read(0, 1):
            os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
            os.close(nothing)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            status, report = _run(command, job.id)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            if slot:
                _hold_for_leftovers(slot, job.id)
                holds.release(slot, job.id)
            job.end(status, report)
        finally:
            os._exit(status)


def _hold_for_leftovers(slot: str, id: str) -> None:
    """Keeps the copy for the processes that the job has left running, whose entries begin with its id."""
    with contextlib.suppress(OSError):
        for entry in registry.entries():
            if entry.kind == "leftovers" and entry.id.startswith(id):
                holds.hold(slot, entry)


def _run(command: Command, id: str) -> tuple[int, dict[str, Any] | None]:
    try:
        outcome = run.run(command, run_id=id)
    except (UsageError, StartError) as error:
        print(f"rankrun: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 125, None
    return outcome.report.exit_code, dataclasses.asdict(outcome.report) | {"text": outcome.text}


def _pass_on_interrupts(job: DetachedJob) -> list[int]:
    """Gives the driver each Ctrl-C from now on. The list has an item for each."""
    driver, received = job.driver(), []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if driver and driver.pid and registry.is_alive(driver):
            with contextlib.suppress(ProcessLookupError):
                os.kill(driver.pid, number)

    signal.signal(signal.SIGINT, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    return received


def _has_begun(job: DetachedJob) -> bool:
    driver = job.driver()
    with contextlib.suppress(client.Silent):
        ranks = client.ask(driver, AskRanks()) if driver else []
        return bool(ranks) and all(rank["pid"] for rank in ranks)
    return False


def _never_began(job: DetachedJob) -> bool:
    report = stored_report(FoundJob(job.id, None))
    return not report or any(cause["kind"] == "start" for cause in report["causes"])


def _status_of(job: DetachedJob) -> int:
    if (status := job.status()) is None:
        raise StartError(
            f"job {job.id} has ended, and left no status. Was its rankrun killed, or the disk full?"
        )
    return status
