"""Serves one driver, one attempt after another, until the driver or the guardian is gone."""

import os
import signal
import time
from typing import TYPE_CHECKING

from rankrun._agent import guardian, tree
from rankrun._agent.attempt import NodeAttempt
from rankrun._agent.children import Children
from rankrun._agent.template_cache import TemplateCache
from rankrun._base.version import PYTHON, __version__
from rankrun._environ import devices
from rankrun._wire import messages as m
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.presence import Beat, Hello

if TYPE_CHECKING:
    from rankrun._agent.leftovers import Leftovers
    from rankrun._agent.shipments import Shipments

_HASH_SEED = int.from_bytes(os.urandom(4), "big") or 1  # 0 would turn the hashes' randomness off
_ECHO_TIME = 1.0
# Slurm announces its SIGSTOP, which does not reach a driver on the login node.
_SUSPENSION = (signal.SIGTSTP, signal.SIGCONT)
_SLURM_TIME = 0.5  # for Slurm's signal to reach this node too


def hello_at(address: str = "127.0.0.1", interface: str = "") -> Hello:
    gpus = devices.offered()
    return Hello(
        __version__,
        os.uname().nodename,
        PYTHON,
        address,
        interface,
        gpus,
        devices.usable_cpus(),
        _HASH_SEED,
        m.protocol(),
    )


def _may_come_from_slurm(order: m.Stop | m.Signal) -> bool:
    if isinstance(order, m.Stop) and not (order.passed_on and order.grace > _SLURM_TIME):
        return False
    return order.signal in guardian.JOB_SIGNALS and "SLURM_JOB_ID" in os.environ


def _look_for(project: m.FindProject) -> m.FoundProject:
    if project.mark:
        return m.FoundProject(project.mark, os.path.exists(project.mark), os.path.isdir(project.root))
    from rankrun._shipping.root import identity

    found = identity(project.root)
    return m.FoundProject(None, bool(found) and found == project.identity, bool(found))


class Agent:
    def __init__(self, loop: Loop, driver: Channel) -> None:
        self._loop, self._driver = loop, driver
        self._children = Children()
        self._templates = TemplateCache(loop, self._children)
        self._attempt: NodeAttempt | None = None
        self._leftovers: Leftovers | None = None
        self._shipments: Shipments | None = None
        self._lease: Timer | None = None
        self._suspending = False
        self._signalled: dict[int, float] = {}

    def serve(self, hello: Hello, guardian_gone: int) -> None:
        # Under nohup, SIGHUP stays ignored here and so in the ranks.
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        heeded = [number for number in guardian.JOB_SIGNALS if number != signal.SIGHUP or not nohup]
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._loop.on_signals([signal.SIGCHLD, *_SUSPENSION, *heeded], self._on_signal)
        self._guardian_gone = guardian_gone
        self._loop.on_readable(guardian_gone, self._loop.stop)
        self._greet(hello)
        try:
            self._loop.run()
        finally:
            if self._attempt:
                self._attempt.abandon()
            tree.kill_all()
            if self._attempt and self._shipments:
                self._shipments.abandon()

    def _greet(self, hello: Hello) -> None:
        self._driver.listen(self._on_message, lambda _: self._hung_up())
        self._driver.send(hello)

    def _hung_up(self) -> None:
        self._driver.close()
        self._hold_for(0)
        if self._shipments and not self._attempt:
            self._shipments.close()
            self._shipments = None
        self._driver_gone()

    def _driver_gone(self) -> None:
        if not (self._attempt and self._attempt.give_notice(self._loop.stop)):
            self._loop.stop()

    def _on_message(self, message: m.Message, payload: bytes) -> None:
        if isinstance(message, Beat):
            self._renew(message.lease)
        elif isinstance(message, m.FindProject):
            self._driver.send(_look_for(message))
        elif isinstance(message, m.Cargo | m.Taken):
            from rankrun._agent.shipments import Shipments

            self._shipments = self._shipments or Shipments(self._loop, self._driver)
            self._shipments.hear(message, payload)
        elif isinstance(message, m.Prepare):
            self._attempt = NodeAttempt(
                self._loop, self._driver, self._children, self._templates, message, self._closed
            )
            self._attempt.prepare()
        elif self._attempt and isinstance(message, m.Stop | m.Signal) and _may_come_from_slurm(message):
            self._signal_once(self._attempt, message, _SLURM_TIME)
        elif self._attempt and not (isinstance(message, m.Signal) and self._is_echo(message.signal)):
            self._attempt.handle(message, payload)

    def _signal_once(self, attempt: NodeAttempt, order: m.Stop | m.Signal, wait: float) -> None:
        """Passes a signal on unless the scheduler's own comes too: a second would break into a handler."""
        if attempt is not self._attempt:
            return
        if self._is_echo(order.signal):
            if isinstance(order, m.Stop):
                attempt.handle(order._replace(signal=signal.SIGCONT), b"")
        elif wait:
            self._loop.later(wait, lambda: self._signal_once(attempt, order, 0))
        else:
            attempt.handle(order, b"")

    def _is_echo(self, number: int) -> bool:
        """Whether this signal has just reached the agent too, and so the whole job with its ranks."""
        return number in self._signalled and time.monotonic() - self._signalled.pop(number) < _ECHO_TIME

    def _closed(self, leftovers: "Leftovers | None") -> None:
        self._attempt, self._leftovers = None, leftovers
        if leftovers:
            self._renew(0)
            self._templates.forget_all()
            self._loop.close_fd(self._guardian_gone)

            def hear(message: m.Message, payload: bytes) -> None:
                if isinstance(message, m.LaterOutput):
                    leftovers.take_over(message.logs)
                elif isinstance(message, Beat):  # their outputs may have yet to be fetched
                    self._driver.send(Beat(message.lease))
                elif self._shipments:
                    self._shipments.hear(message, payload)

            def part(why: str) -> None:
                leftovers.take_over()
                self._detach()

            self._driver.listen(hear, part)

    def _detach(self) -> None:
        """Lets whatever started the agent end, and holds no folder or stream of its."""
        os.chdir("/")
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(nothing, fd)
        guardian.dismiss()

    def _renew(self, seconds: float) -> None:
        self._driver.send(Beat(seconds, self._suspending))
        self._hold_for(seconds)

    def _hold_for(self, seconds: float) -> None:
        """Gives the driver up after so long a silence. On a slow line, files may hold up its heartbeats."""

        def check() -> None:
            if (left := self._driver.heard + seconds - self._loop.now()) > 0:
                self._lease = self._loop.later(left, check)
            else:
                self._hung_up()

        if self._lease:
            self._lease.cancel()
        self._lease = self._loop.later(seconds, check) if seconds else None

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._children.reap()
            if self._attempt:
                self._attempt.child_ended()
        if self._leftovers:
            self._leftovers.on_signal(number)
        elif number in _SUSPENSION:
            self._suspending = number == signal.SIGTSTP
            self._driver.send(Beat(0, self._suspending))
        elif number == signal.SIGCHLD:
            return
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            self._signalled[number] = time.monotonic()
        elif self._attempt:
            self._signalled[number] = time.monotonic()
            self._driver.send(m.Signalled(number))
        else:
            self._loop.stop()
