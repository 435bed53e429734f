"""Tells the driver of the exception that ends a rank's program."""

import signal
import sys
import time
from types import FrameType, TracebackType
from typing import Any

from rankrun._rank.exit import flush_streams
from rankrun._rank.link import AgentLink
from rankrun._rank.stack import is_rankruns
from rankrun._wire.rank_messages import Failed

_LONGEST_SUMMARY = 8 << 10
_SIGCHLD_TIME = 1.0  # a dying process closes its sockets before its parent hears of it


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


class _SignalGuard:
    """Runs the program's signal handlers, and keeps what they raise from breaking into the report."""

    def __init__(self, late: BaseException | None) -> None:
        self.raised: list[BaseException] = [late] if late else []
        self.handlers: dict[int, Any] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised.append(error)

    def take_over(self) -> None:
        for number in range(1, signal.NSIG):
            if callable(handler := signal.getsignal(number)) and handler is not self:
                self.handlers[number] = handler
                signal.signal(number, self)

    def hand_back(self) -> None:
        for number, handler in self.handlers.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)

    @property
    def errors(self) -> list[BaseException]:
        """The first of each type. A request to exit is no news to a rank that is ending."""
        return list({type(one): one for one in reversed(self.raised) if isinstance(one, Exception)}.values())


def report(link: AgentLink, error: BaseException, hook: ExceptHook, late: BaseException | None = None) -> int:
    """Tells the driver of an uncaught exception, waits to be released, and returns the exit status.

    `late` is what a signal's handler has raised since.
    """
    given = error.code if isinstance(error, SystemExit) else 1
    code = given & 0xFF if isinstance(given, int) else int(given is not None)
    if code == 0:
        return 0
    guard = _SignalGuard(late)
    for _ in range(signal.NSIG):  # each handler may still raise until it is taken over
        try:
            guard.take_over()
            break
        except BaseException as interruption:
            guard.raised.append(interruption)
    try:
        try:
            flush_streams()
            failed, pickled = _describe(link.rank, error, code, guard)
            code = failed.code
            if link.in_rank and link.fail(failed, pickled):
                hook.reported = error
            if not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
            elif not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
        finally:
            guard.raised.clear()
            guard.hand_back()
    except BaseException:
        pass  # the program's own hook raised, or one of its handlers again; the first failure stands
    hook.reported = None  # its frames would keep the program's objects until the builtins are gone
    return code


def _describe(rank: int, error: BaseException, code: int, guard: _SignalGuard) -> tuple[Failed, bytes]:
    """Returns the failure's message and the pickled exception, or a plainer message if it must."""
    try:
        from rankrun._rank import failure, first_error, pickles

        # The DataLoader's handler says which worker died, and of what.
        if signal.SIGCHLD in guard.handlers and first_error.has_lost_a_child(error):
            deadline = time.monotonic() + _SIGCHLD_TIME
            while not guard.errors and time.monotonic() < deadline:
                time.sleep(0.005)
        late = guard.errors
        first = first_error.first_error(error, late)
        return failure.describe(rank, error, late), pickles.pickle_exception(first)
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
