"""Takes a Python rank from its agent's order to its exit, the same way whether it was forked or started cold.

The process may exist before its job does, so its streams, folder and variables all come with the order.
"""

import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from rankrun._base import kernel
from rankrun._base.errors import too_many_processes
from rankrun._rank import store, versions
from rankrun._rank.exit import leave, unwinding
from rankrun._rank.link import AgentLink
from rankrun._rank.loading import when_loaded
from rankrun._rank.program import importer, run_program
from rankrun._rank.reporting import ExceptHook, report
from rankrun._rank.shims import python_start, python_workers
from rankrun._rank.stack import stack_of
from rankrun._wire.peer import Peer
from rankrun._wire.rank_messages import Refused, RunProgram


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
    hook = sys.excepthook = ExceptHook(silent=link.program.kind == "entry")
    code, returned = 0, False
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as _boot.py set it, for rankrun's own start
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if watch:
            watch(link)
        run_program(link)
        returned = True
    except BaseException as error:
        try:
            code = report(link, error, hook)
        except BaseException as late:  # from a signal's handler, before the report could guard against that
            code = report(link, error, hook, late)
    leave(link, code, returned, lambda error: report(link, error, hook))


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
    link.dump_fd = fds[2]
    store.provide(link)
    if order.authkey:
        when_loaded("multiprocessing.process", partial(_share_key, bytes.fromhex(order.authkey)))
    for part in order.parts:
        import_module(part).serve(link)
    unwinding.serve(link)
    python_workers.note_origins(stack_of)
    try:
        link.start()
    except RuntimeError as error:
        peer.send(Refused(too_many_processes(str(error))))
        os._exit(1)
    importer.enter(order.program)  # last, or a file of the program's could stand in for a module above
    versions.tell(link)
    return link


def _share_key(key: bytes, process: ModuleType) -> None:
    """Lets a manager's proxy from the caller, or from another rank, connect."""
    process.current_process().authkey = key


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
