"""Stands in for srun, and is all the agents that it would start: each a real connection, with no ranks.

SIGUSR1 makes one rank die, after which every other reports a lost connection, as they would under gloo.
The file named by SIMULATION_RESULT then gets the seconds until the last node hears the verdict.
"""

import os
import resource
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

from rankrun._agent.remote import dial_back
from rankrun._base.version import PYTHON, __version__
from rankrun._model.frame import Frame
from rankrun._observers.insight.timing.messages import AskProfile
from rankrun._wire import messages as m
from rankrun._wire import survey
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.presence import Beat, Hello
from rankrun._wire.secret import TICKET_VARIABLE
from support.simulated_profiles import SimulatedRanks

CULPRIT = 421
_LIBRARY = "/venv/lib/python3/site-packages/torch/distributed/distributed_c10d.py"
_OWN = [Frame("/job/train.py", 10 * depth, f"level_{depth}", "step(batch)") for depth in range(1, 9)]
_WAITING = [*_OWN, *(Frame(_LIBRARY, 3000 + depth, "all_reduce", "work.wait()") for depth in range(12))]
_WORK = {(f"model/layers.py:{line}", "running"): 0.05 for line in range(20)}
_SLOW = _WORK | {("train.py:80", "running"): 0.25}
_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
_TRACEBACK = "".join(
    f'  File "{file}", line {line}, in {name}\n    {text}\n' for file, line, name, text in _WAITING
)


class Agent:
    def __init__(self, loop, node, on_verdict, on_close):
        self._node, self._on_verdict, self._ranks = node, on_verdict, []
        self._simulated = SimulatedRanks(node, steps=160, samples=200)
        line = dial_back(node)
        self._channel = Channel(loop, *line.fds, tls=line.tls)
        self._channel.listen(self._obey, lambda _: on_close(self))

    def fail(self):
        for rank in self._ranks:
            lost = m.Failed(rank, "exception", 1, _LOST, f"{_TRACEBACK}{_LOST}\n", "lost")
            self._channel.send(m.Exited(rank, None, signal.SIGKILL) if rank == CULPRIT else lost)

    def end(self):
        for rank in set(self._ranks) - {CULPRIT}:
            self._channel.send(m.Exited(rank, 1, None))

    def _obey(self, order, payload):
        send = self._channel.send
        if isinstance(order, survey.Survey):
            send(survey.Addresses("simulator", ["127.0.0.1"], 0))
        elif isinstance(order, survey.Settle):
            send(Hello(__version__, f"node{self._node}", PYTHON, order.address, "lo", protocol=m.protocol()))
        elif isinstance(order, Beat):
            send(order)
        elif isinstance(order, m.FindProject):
            send(m.FoundProject(order.mark, is_shared=True, has_folder=True))
        elif isinstance(order, m.Prepare):
            self._ranks = order.ranks
            for parts in filter(lambda parts: parts.messages, order.observers):
                import_module(parts.messages)
            send(m.Ready([29500] * len(order.ports)))
        elif isinstance(order, m.Start):
            for rank in self._ranks:
                send(m.Started(rank, 1000 + rank))
                send(m.Output(rank, 1), b"ready\n")
        elif isinstance(order, AskProfile):
            work = {rank: _SLOW if rank == CULPRIT else _WORK for rank in self._ranks}
            for profile in self._simulated.round(work, longest=1.3):
                send(profile)
        elif isinstance(order, m.GetStack):
            for rank in self._ranks:
                send(m.Stack(rank, "answered", _OWN[:3] if rank == CULPRIT else _WAITING))
        elif isinstance(order, m.Release) and order.rank is None:
            self._on_verdict()
        elif isinstance(order, m.Stop):
            send(m.Closed([]))


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    count = next(int(word.partition("=")[2]) for word in sys.argv if word.startswith("--ntasks="))
    loop, ticket, agents, times = Loop(), os.environ[TICKET_VARIABLE], [], []

    def fail(_):
        """The driver is held meanwhile, so that it gets all the news at once, as from separate machines."""
        os.kill(os.getppid(), signal.SIGSTOP)
        for agent in agents:
            agent.fail()
        times.append(time.monotonic())
        os.kill(os.getppid(), signal.SIGCONT)

    def decided():
        times.append(time.monotonic())
        if len(times) == count + 1:
            Path(os.environ["SIMULATION_RESULT"]).write_text(str(times[-1] - times[0]))
            for agent in agents:
                agent.end()

    def closed(agent):
        agents.remove(agent)
        if not agents:
            loop.stop()

    loop.on_signals([signal.SIGUSR1], fail)
    for node in range(count):
        os.environ[TICKET_VARIABLE] = ticket  # an agent removes it
        agents.append(Agent(loop, node, decided, closed))
    loop.run()


if __name__ == "__main__":
    main()
