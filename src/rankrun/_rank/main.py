"""Takes a Python rank from its agent's order to its exit, the same way whether it was forked or started cold.

The process may exist before its job does, so its streams, folder and variables all come with the order.
"""

import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module
from types import TracebackType
from typing import NoReturn

from rankrun._base import kernel
from rankrun._base.errors import too_many_processes
from rankrun._rank import store
from rankrun._rank.exit import flush_streams, leave, unwinding
from rankrun._rank.link import AgentLink
from rankrun._rank.program import importer, run_program
from rankrun._rank.shims import python_start
from rankrun._rank.stack import is_rankruns
from rankrun._wire.peer import Peer
from rankrun._wire.rank_messages import Failed, Refused, RunProgram

_LONGEST_SUMMARY = 8 << 10


def main(arguments: list[str]) -> NoReturn:
    run_rank(int(arguments[0]))


def run_rank(
    control_fd: int, forked_by: int | None = None, watch: Callable[[AgentLink], object] | None = None
) -> NoReturn:
    """Runs the program that the agent names on this descriptor, and ends the process.

    `forked_by` is the pid of the parent that forked it, and that is about to hand it to the agent. `watch` is
    called just before the program.
    """
    link = _set_up(Peer(control_fd), forked_by)
    hook = sys.excepthook = _ExceptHook(silent=link.program.kind == "entry")
    code, returned = 0, False
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as _boot.py set it, for rankrun's own start
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if watch:
            watch(link)
        run_program(link)
        returned = True
    except BaseException as error:
        code = _report(link, error, hook)
    leave(link, code, returned, lambda error: _report(link, error, hook))


def _set_up(peer: Peer, forked_by: int | None) -> AgentLink:
    """Waits for the order, and makes this process that rank."""
    peer.receive()
    fds = peer.take_descriptors()  # the three standard streams, and for rank 0 those of the store
    received = peer.receive()
    if received is None or not isinstance(order := received[0], RunProgram):
        os._exit(1)  # the attempt was called off
    while os.getppid() == forked_by:
        time.sleep(0.0005)  # it is exiting, and nothing tells a process that it has been adopted
    kernel.die_with(order.agent)
    _adopt_streams(fds[:3])
    os.chdir(order.cwd)
    python_start.renew_original_dir()
    os.environ.update(order.variables)
    if cpus := order.variables.get("RANKRUN_CPUS"):
        os.sched_setaffinity(0, map(int, cpus.split(",")))
    if order.program.kind != "entry":
        sys.orig_argv = order.program.command_line(sys.executable)
        kernel.set_command_line(sys.orig_argv)
    link = AgentLink(peer, order, fds[3:])
    store.provide(link)
    for part in order.parts:
        import_module(part).serve(link)
    unwinding.serve(link)
    try:
        link.start()
    except RuntimeError as error:
        peer.send(Refused(too_many_processes(str(error))))
        os._exit(1)
    importer.enter(order.program)  # last, or a file of the program's could stand in for a module above
    return link


def _adopt_streams(fds: list[int]) -> None:
    """Takes on the rank's standard streams.

    sys.stdout and sys.stderr stay the same objects, since preloaded logging handlers hold them.
    """
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
    os.close(fds[0])
    os.close(fds[1])
    python_start.reopen_stdin()
    # A descriptor of their own lets dumps reach the agent even if the program redirects number 2.
    faulthandler.enable(fds[2])
    # faulthandler puts the former action back when Python finalizes, and the default would kill the rank.
    kernel.libc.signal(kernel.DUMP_SIGNAL, int(signal.SIG_IGN))
    faulthandler.register(kernel.DUMP_SIGNAL, fds[2])


class _ExceptHook:
    """Keeps quiet about the exception that the driver will print, once for all ranks."""

    def __init__(self, *, silent: bool) -> None:
        """Unless this is `silent`, a hook that the site or a library installed still gets that exception."""
        self.reported: BaseException | None = None
        self._previous = sys.excepthook
        self._silent = silent or self._previous is sys.__excepthook__

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not self.reported or not self._silent:
            self._previous(kind, error, trace)


def _report(link: AgentLink, error: BaseException, hook: _ExceptHook) -> int:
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
