"""Starts the rankrun command: picks a subcommand or a job, and turns the result into an exit status.

It imports only what the chosen one needs, since each import adds to the start of every job.
"""

import gc
import os
import signal
import sys

from rankrun._base.errors import StartError, UsageError, working_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# For each, its module and the function there that takes the remaining words and returns the exit status.
SUBCOMMANDS = {
    "ps": ("rankrun._cli.live.commands", "ps"),
    "top": ("rankrun._cli.live.commands", "top"),
    "stacks": ("rankrun._cli.live.commands", "show_stacks"),
    "logs": ("rankrun._cli.live.commands", "show_logs"),
    "report": ("rankrun._cli.live.commands", "report"),
    "stop": ("rankrun._cli.live.commands", "stop"),
    "fetch": ("rankrun._cli.away.fetching", "main"),
    "doctor": ("rankrun._cli.doctor.command", "main"),
    "submit": ("rankrun._cli.submit.main", "main"),
}


def main() -> "NoReturn":
    """Runs the command line, and exits. rankrun's own errors become a line of text and an exit status."""
    gc.set_threshold(50_000)  # the imports make no garbage, and would be searched for it many times over
    _fill_closed_streams()
    try:
        status = _serve() if sys.argv[1:] == ["--serve"] else dispatch(sys.argv[1:])
        sys.stdout.flush()
    except (UsageError, StartError) as error:
        print(f"rankrun: {error}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 125
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains once more as it exits
        status = 128 + signal.SIGPIPE
    gc.freeze()  # or Python takes a tenth of a short job's time to free what is about to go anyway
    sys.exit(status)


def dispatch(words: list[str]) -> int:
    from rankrun._cli.settings import applied

    words = applied(words, SUBCOMMANDS)
    if any(word == "--on" or word.startswith("--on=") for word in words):  # it may be the program's
        from rankrun._cli.away.words import split_host

        host, words = split_host(words, SUBCOMMANDS)
        if host is not None:
            from rankrun._cli.away.sending import run_on_host

            return run_on_host(host, words)
    return _here(words)


def _here(words: list[str]) -> int:
    """Runs a command line on this machine, as it stands."""
    if not words or words[0] not in SUBCOMMANDS:
        return _job(words)
    from importlib import import_module

    module, function = SUBCOMMANDS[words[0]]
    return int(getattr(import_module(module), function)(words[1:]))


def _job(words: list[str]) -> int:
    from rankrun._cli import parser, run

    working_folder()
    values, rest = parser.split(words)
    if values.get("help"):
        from rankrun._cli.explain import help_text

        print(help_text())
    elif values.get("version"):
        from rankrun._base.version import __version__

        print(f"rankrun {__version__}")
    elif values.get("dry_run"):
        from rankrun._cli.job import dry_run

        print(dry_run(parser.command_of(values, rest, os.environ)))
    elif values.get("detach"):
        from rankrun._cli.away import in_pods
        from rankrun._cli.away.detach import detach
        from rankrun._records.run_id import new_run_id

        command = parser.command_of(values, rest, os.environ)._replace(words=words)
        if in_pods.needs_pods(command.options):
            return in_pods.detach_in_pods(command, words)
        return detach(command, new_run_id())
    else:
        outcome = run.run(parser.command_of(values, rest, os.environ)._replace(words=words))
        return outcome.report.exit_code or (128 + signal.SIGPIPE if outcome.reader_gone else 0)
    return 0


def _serve() -> int:
    """Works for the rankrun of another machine, which has logged in here."""
    from rankrun._cli.away.serving import serve

    return serve(_here)


def _fill_closed_streams() -> None:
    """Opens /dev/null for each closed standard stream, or one of rankrun's descriptors would become it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
