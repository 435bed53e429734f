"""Carries out a request as one job, and reports its end as launch.py does."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._cli.signals import Signals
from rankrun._driver.api import JobSpec, Outcome, OutputSink, RankCommand, RankPool
from rankrun._model.options import Options
from rankrun._model.plan import NodeSpec, Plan
from rankrun._model.ranks import RankSpec
from rankrun.compat._commands import plain_command
from rankrun.compat._espnet.logs import Log, rotate, shown_log
from rankrun.compat._espnet.modes import Request
from rankrun.compat._tails import tail

_SHOWN_LINES = 1000
_CANCEL_TIME = 10.0  # for a queue's script to cancel its job, when this process has been killed


def launch(request: Request) -> None:
    """Runs the job. Raises RuntimeError if it fails, and KeyboardInterrupt or SystemExit at a signal."""
    path = None if request.flags.log == "-" else request.flags.log
    commands: dict[int, list[str]] = {}
    with contextlib.ExitStack() as stack:
        if request.init_file:
            _make_folder_for(request.init_file)
            stack.callback(_remove, request.init_file)
        if path:
            rotate(path, request.flags.max_num_log_files)
            print(f"rankrun: the log is {path}", file=sys.stderr)
        if request.script:
            name = path or stack.enter_context(shown_log())
            name = f"./{name}" if name.startswith("-") else name  # or the script takes it for an option
            commands[0] = request.by_script(name)
            outcome = _by_script(commands[0], name)
        else:
            log = Log(path, labelled=bool(request.slots)) if path else None
            if log:
                stack.callback(log.close)
            if request.slots:
                outcome = _by_ssh(request, log, commands)
            else:
                commands[0] = request.on_one_node()
                outcome = _here(commands[0], log)
    _conclude(outcome, commands, path, on_ranks=bool(request.slots))


def _by_script(words: list[str], log: str) -> Outcome:
    # A queue's script cancels its job on SIGINT and SIGTERM. Any other signal would end the script alone.
    spec = plain_command(words, Options(label=False))._replace(notice=_CANCEL_TIME, script_log=log)
    return _run(spec, as_sigterm=True)


def _here(words: list[str], log: Log | None) -> Outcome:
    """Writes the log as run.pl does, since recipes read its first and last lines."""
    spec = plain_command(words, Options(label=False))
    if not log:
        return _run(spec)
    started = time.time()
    log.add("# " + shlex.join(words).replace("\n", "\n# "), f"# Started at {_date()}", "#")
    outcome = _run(spec._replace(output=log))
    seconds, [rank] = int(time.time() - started), outcome.report.ranks
    if rank.pid is None:
        log.add(*(cause.message for cause in outcome.report.causes))
    # 127 is a shell's word for a command that did not start.
    ending = f"0; signal {rank.signal}" if rank.signal else 127 if rank.exit_code is None else rank.exit_code
    log.add(
        f"# Accounting: time={seconds} threads=1",
        f"# Ended (code {ending}) at {_date()}, elapsed time {seconds} seconds",
    )
    return outcome


def _by_ssh(request: Request, log: Log | None, commands: dict[int, list[str]]) -> Outcome:
    ranks_on: dict[str, list[int]] = {}
    for rank, slot in enumerate(request.slots):
        ranks_on.setdefault(slot.host, []).append(rank)
    nodes = [NodeSpec(host, ranks, index) for index, (host, ranks) in enumerate(ranks_on.items())]

    def adapt(rank: RankSpec, usual: RankCommand) -> RankCommand:
        commands[rank.rank] = request.by_ssh(rank.rank, int(usual.variables["MASTER_PORT"]))
        return RankCommand(commands[rank.rank][1:], {})

    spec = plain_command(request.child, Options(envfile=request.envfile, label=True))
    plan = Plan("ssh", "--host names the nodes", nodes)
    return _run(spec._replace(plan=plan, output=log or OutputSink(), adapt=adapt, stdin=False))


def _run(spec: JobSpec, *, as_sigterm: bool = False) -> Outcome:
    with Signals(as_sigterm=as_sigterm) as signals, RankPool() as pool:
        return pool.run(spec, follow=signals.give_to)


def _conclude(
    outcome: Outcome, commands: Mapping[int, list[str]], log: str | None, *, on_ranks: bool
) -> None:
    report = outcome.report
    if report.status == "ok":
        return
    if report.status == "interrupted":
        raise KeyboardInterrupt if report.exit_code == 128 + signal.SIGINT else SystemExit(report.exit_code)
    parts = []
    if log and (end := tail(log, _SHOWN_LINES)):
        parts.append(f"################### The last {_SHOWN_LINES} lines of {log} ###################\n{end}")
    blamed = [cause.ranks[0] for cause in report.causes if cause.ranks and cause.ranks[0] in commands]
    parts.append(outcome.text)
    for rank in blamed[:1]:
        whose = f"Rank {rank}'s" if on_ranks else "The"
        parts.append(f"{whose} command was: {shlex.join(commands[rank])}")
    raise RuntimeError("\n\n".join(parts))


def _make_folder_for(file: str) -> None:
    try:
        os.makedirs(os.path.dirname(file), exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot make the folder of {file} ({error.strerror}). Give --init_file_prefix a shared, "
            "writable place, or give --master_port."
        ) from None


def _remove(file: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file)


def _date() -> str:
    return time.strftime("%a %b %e %H:%M:%S %Z %Y")
