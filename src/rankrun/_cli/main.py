"""The entry point of the rankrun command."""

import gc
import os
import signal
import sys

from rankrun._base.errors import StartError, UsageError, working_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> "NoReturn":
    """Runs the command line, and exits. rankrun's own errors become a line of text and an exit status."""
    gc.set_threshold(50_000)  # the imports make no garbage, and would be searched for it many times over
    _fill_closed_streams()
    try:
        status = dispatch(sys.argv[1:])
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
    if words[:1] == ["doctor"]:
        import rankrun._cli.doctor as doctor

        return doctor.main(words[1:])
    if words[:1] == ["submit"]:
        from rankrun._cli.submit import main as submit

        return submit.main(words[1:])
    if words and words[0] in ("ps", "stacks", "logs", "stop"):
        import rankrun._cli.live as live

        return live.main(words[0], words[1:])
    return _job(words)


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
        print(run.dry_run(parser.command_of(values, rest, os.environ)))
    else:
        outcome = run.run(parser.command_of(values, rest, os.environ))
        return outcome.report.exit_code or (128 + signal.SIGPIPE if outcome.reader_gone else 0)
    return 0


def _fill_closed_streams() -> None:
    """Opens /dev/null for each closed standard stream, or one of rankrun's descriptors would become it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
