"""Tells the driver of the exception that ends a rank's program."""

import sys
from types import TracebackType

from rankrun._rank.exit import flush_streams
from rankrun._rank.link import AgentLink
from rankrun._rank.stack import is_rankruns
from rankrun._wire.rank_messages import Failed

_LONGEST_SUMMARY = 8 << 10


class ExceptHook:
    """Keeps quiet about the exception that the driver will print, once for all ranks."""

    def __init__(self, *, silent: bool) -> None:
        """Unless this is `silent`, a hook that the site or a library installed still gets that exception."""
        self.reported: BaseException | None = None
        self._previous = sys.excepthook
        self._silent = silent or self._previous is sys.__excepthook__

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not self.reported or not self._silent:
            self._previous(kind, error, trace)


def report(link: AgentLink, error: BaseException, hook: ExceptHook) -> int:
    """Tells the driver of an uncaught exception, waits to be released, and returns the exit status."""
    given = error.code if isinstance(error, SystemExit) else 1
    code = given & 0xFF if isinstance(given, int) else int(given is not None)
    if code == 0:
        return 0
    try:
        flush_streams()
        failed, pickled = _describe(link.rank, error, code)
        code = failed.code
        if link.in_rank and link.fail(failed, pickled):
            hook.reported = error
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
    except BaseException:
        pass  # a signal's handler or the program's own hook raised; the first failure stands
    hook.reported = None  # its frames would keep the program's objects until the builtins are gone
    return code


def _describe(rank: int, error: BaseException, code: int) -> tuple[Failed, bytes]:
    """Returns the failure's message and the pickled exception, or a plainer message if it must."""
    try:
        from rankrun._rank import failure, pickles

        return failure.describe(rank, error), pickles.pickle_exception(error)
    except Exception:
        pass  # nothing can be imported: descriptors or memory have run out, or a module is shadowed
    text, trace = "", error.__traceback__
    while trace:
        frame = trace.tb_frame
        if not is_rankruns(frame):
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            text += f'  File "{file}", line {trace.tb_lineno}, in {function}\n'
        trace = trace.tb_next
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_SUMMARY]
    return Failed(rank, "exception", code, summary, f"{text[-_LONGEST_SUMMARY:]}{summary}\n"), b""
