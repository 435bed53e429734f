"""An observer that rankrun does not know of, with parts in the driver, the agent and the rank."""

import sys

import pytest

MESSAGES = """
from typing import NamedTuple
from rankrun._wire.codec import DOWN, UP, message

@message(DOWN, crosses=True)
class Ping(NamedTuple):
    rank: int

@message(UP, crosses=True)
class Pong(NamedTuple):
    rank: int
    pid: int
    seen_by_agent: bool = False
"""
AGENT = """
from toy.messages import Pong

def attach(rank):
    rank.from_rank[Pong] = lambda pong: rank.report(pong._replace(seen_by_agent=pong.pid == rank.pid))
"""
RANK = """
import os
from toy.messages import Ping, Pong

def serve(link):
    def answer(*_):
        link.send(Pong(link.rank, os.getpid()))
        open(f"pinged-{os.getpid()}", "w").close()
    link.handlers[Ping] = answer
"""
COMMAND = """
from rankrun._cli.main import main
from rankrun._driver.observing import AttemptBegan, AttemptEnded, JobEnded, Observer
from rankrun._observers import standard
from rankrun._wire.messages import Started
from toy.messages import Ping, Pong

def start(job):
    job.note(f"toy begins with {len(job.ranks)} ranks")
    job.subscribe({
        AttemptBegan: lambda began: job.note(f"toy attempt {began.number} has {len(job.ranks)}"),
        Started: lambda started: job.decides and job.send(Ping(started.rank)),
        Pong: lambda pong: job.note(f"toy pong {pong.rank} {pong.seen_by_agent}"),
        AttemptEnded: lambda _: job.note("toy attempt ends"),
        JobEnded: lambda _: job.note("toy ends"),
    })

standard.standard_observers = lambda: [Observer(start, "toy.messages", "toy.agent", "toy.rank")]
main()
"""
UNTIL_PINGED = """
import os, time
while not os.path.exists(f"pinged-{os.getpid()}"):
    time.sleep(0.01)
"""


@pytest.fixture
def toy(cli, monkeypatch):
    for name, source in {"messages": MESSAGES, "agent": AGENT, "rank": RANK}.items():
        cli.write(source, f"toy/{name}.py")
    monkeypatch.setenv("PYTHONPATH", str(cli.folder))
    return lambda *words: cli.start(*words, command=[sys.executable, cli.write(COMMAND, "command.py")])


def told(result):
    return [line.removeprefix("rankrun: toy ") for line in result.stderr.splitlines() if " toy " in line]


@pytest.mark.parametrize("start", [["--cold"], ["--preload", "json"]], ids=["cold", "warm"])
def test_it_lives_for_the_whole_job_and_reaches_each_attempts_ranks(toy, start):
    code = UNTIL_PINGED + "exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    result = toy(*start, "--max-restarts", 1, "-c", code).wait().ok()
    attempts = [[f"attempt {number} has 1", "pong 0 True", "attempt ends"] for number in (0, 1)]
    assert told(result) == ["begins with 0 ranks", *attempts[0], *attempts[1], "ends"]


def test_its_messages_cross_to_a_joined_node_as_they_are_declared(toy, port):
    jobs = [toy("--nnodes", 2, "--node-rank", n, "--master-port", port, "-c", UNTIL_PINGED) for n in (0, 1)]
    pongs = [sorted(line for line in told(job.wait().ok()) if "pong" in line) for job in jobs]
    assert pongs == [["pong 0 True", "pong 1 True"], ["pong 1 True"]]


def test_a_node_with_other_declarations_is_refused(toy, cli):
    cli.write(
        "import sys\n" + MESSAGES + "    if 'agent' in sys.argv:\n        more: int = 0", "toy/messages.py"
    )
    result = toy("-c", "0").wait()
    assert result.returncode == 125 and "another build, with other messages in toy.messages" in result.stderr
