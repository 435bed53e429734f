"""Every control of a running job does the same on every way of starting one."""

import json
import os
import select
import signal
import time
from typing import NamedTuple

import psutil
import pytest
from cluster.ways import WAYS
from support.running import RANKRUN
from support.waiting import alive, until

RANKS = range(3)
# Each rank writes down what befalls it, and goes on until it has been told to stop.
PROGRAM = """
import os, signal, sys, time, rankrun
rank = int(os.environ["RANK"])
diary = open(f"{rank}.diary", "w", buffering=1)
last = float("inf")

def note(number, frame):
    global last
    print(signal.Signals(number).name, file=diary)
    if number not in (signal.SIGUSR1, signal.SIGUSR2):  # a second copy gets its time to come
        last = min(last, time.monotonic() + (0.7 if "SLURM_JOB_ID" in os.environ else 0.1))

def asked(word):
    return os.path.exists(f"{word}.{rank}") and not os.unlink(f"{word}.{rank}")

def work():
    calls, answer = 0, 4200 + rank
    while time.monotonic() < last or "stubborn" in sys.argv:
        calls += 1
        if "poll" in sys.argv and rankrun.preempted():
            return print("saved at call", calls, file=diary)
        if calls == 1:
            print(f"rank {rank} is up")
        if asked("speak"):
            print(f"rank {rank} speaks")
        if asked("break"):
            breakpoint()
            print("went on", file=diary)
        time.sleep(0.02)

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, note)
work()
"""


class Command(NamedTuple):
    host: str | None  # of the test cluster
    words: tuple[str, ...] = ()
    around: tuple[str, ...] = ()


class Start(NamedTuple):
    commands: list[Command]
    signalled: str = "all"  # which rankruns get a signal: all, or one host's; scancel reaches every process
    coordinator: str | None = None  # where each node has a rankrun: the host that has ps, stacks and stop
    own: range = RANKS  # the ranks whose logs the coordinator has
    debugged: range = RANKS  # those that can have the terminal


_JOINING = ("--nnodes=2", "--master-addr=node1", "--master-port=29600")
_JOINED = [
    Command(f"node{n + 1}", (*_JOINING, f"--node-rank={n}", f"--nproc-per-node={2 - n}")) for n in (0, 1)
]


def _under(*launcher, signalled="all"):
    return Start([Command("login", (), launcher)], signalled, "node1", range(1), range(0))


STARTS = {
    "local": Start([Command(None, ("-n", "3"))]),
    "keep-warm": Start([Command(None, ("-n", "3", "--keep-warm", "60", "--preload", "json"))]),
    **{name: Start([Command("login", *way)]) for name, way in WAYS.items()},
    "coordinator": Start(_JOINED, "node1", "node1", range(2), range(2)),
    "follower": Start(_JOINED, "node2", "node1", range(2), range(2)),
    "srun-rankrun": _under("srun", "--nodelist=node[1-2]", "--ntasks=3", signalled="scancel"),
    "mpirun-rankrun": _under("mpirun.openmpi", "--host", "node1:2,node2"),
}


class Job:
    def __init__(self, cli, lab, start):
        self.cli, self.lab, self.start = cli, lab, start
        self.terminal, self._stdin = os.openpty()

    def begin(self, *words, args=()):
        words = (*words, self.cli.write(PROGRAM), *args)
        # Inside the launcher, since salloc refuses a terminal that does not control it.
        typed = ("sh", "-c", 'exec "$@" <>"$0"', os.ttyname(self._stdin)) if self.start.debugged else ()
        self.commands = [
            self.cli.start(*own, *words, prefix=self._prefix(host, (*around, *typed)))
            for host, own, around in self.start.commands
        ]
        self.until(lambda: all(f"rank {rank} is up" in self.output for rank in RANKS), "the ranks to start")
        here = [
            one for one in psutil.process_iter(["cwd", "cmdline"]) if one.info["cwd"] == str(self.cli.folder)
        ]
        self.rankruns = [one for one in here if one.info["cmdline"][1:2] == RANKRUN]
        self.ranks = [one for one in here if any(file.path.endswith(".diary") for file in one.open_files())]
        assert len(self.ranks) == len(RANKS)

    @property
    def output(self):
        return "".join(command.stdout + command.stderr for command in self.commands)

    @property
    def diaries(self):
        return [(self.cli.folder / f"{rank}.diary").read_text().splitlines() for rank in RANKS]

    def until(self, condition, what):
        def met():
            over = any(command.popen.poll() is not None for command in self.commands)
            found = condition()
            assert found or not over, f"the job ended before {what}"
            return found

        try:
            return until(met, what)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output}") from None

    def ask(self, *words):
        """Starts one of rankrun's own commands, where the job's is."""
        return self.cli.start(
            *words, prefix=self._prefix(self.start.coordinator or self.start.commands[0].host)
        )

    def listed(self, kind="job"):
        return [one for one in json.loads(self.ask("ps", "--json").wait().ok().stdout) if one["kind"] == kind]

    def await_listing(self):
        return self.until(self.listed, "ps to list it")

    def chosen_rankruns(self):
        if self.start.signalled in ("all", "scancel"):
            return self.rankruns
        return [one for one in self.rankruns if one.pid in self.lab.processes(self.start.signalled)]

    def signal(self, number):
        if self.start.signalled == "scancel":
            job_id = self.lab.run("login", ["squeue", "--noheader", "--format=%i"], check=True).stdout.strip()
            self.lab.run("login", ["scancel", f"--signal={number.name}", job_id], check=True)
        else:
            for one in self.chosen_rankruns():
                one.send_signal(number)

    def expect(self, text):
        seen = bytearray()

        def shown():
            while select.select([self.terminal], [], [], 0)[0]:
                seen.extend(os.read(self.terminal, 1 << 16))
            return text.encode() in seen

        self.until(shown, f"{text!r} on the terminal")

    def end(self, status):
        results = [command.wait() for command in self.commands]
        assert [result.returncode for result in results] == [status] * len(results), results
        until(lambda: not any(map(alive, self.ranks)), "the ranks to be gone")

    def close(self):
        os.close(self.terminal)
        os.close(self._stdin)
        for kept in self.listed("template") if "--keep-warm" in self.start.commands[0].words else ():
            self.ask("stop", kept["id"]).wait().ok()

    def _prefix(self, host, around=()):
        words = [*around, "env", f"XDG_STATE_HOME={self.cli.folder}/state"]
        return self.lab.command(host, words) if host else words


def starts(*names):
    """Those on the cluster are marked, since `job` asks for it too late for conftest.py to see."""
    return [
        pytest.param(name, marks=[pytest.mark.root] * bool(STARTS[name].commands[0].host)) for name in names
    ]


@pytest.fixture(params=starts(*STARTS))
def job(request, cli):
    start = STARTS[request.param]
    made = Job(cli, request.getfixturevalue("lab") if start.commands[0].host else None, start)
    yield made
    made.close()


# The controls that leave the job running. Each returns what it adds to every rank's diary.


def ps(job):
    [listed] = job.await_listing()
    assert [rank["rank"] for rank in listed["ranks"]] == list(RANKS)
    assert all(rank["pid"] and rank["memory_bytes"] for rank in listed["ranks"]), listed


def top(job):
    rows = job.ask("top").wait().ok().stdout.split("\n\n")[1].splitlines()
    assert [row.split()[0] for row in rows] == ["RANK", *map(str, RANKS)] and "MEMORY" in rows[0], rows


def stacks(job):
    text = job.ask("stacks").wait().ok().stdout
    assert text.count(" at script.py:") == text.count("Rank") > 0 and "in work" in text, text


def native_stacks(job):
    result = job.ask("stacks", "--native").wait()
    assert result.returncode == 0 or "pip install py-spy" in result.stderr, result
    assert result.stdout.count(" at script.py:") == result.stdout.count("Rank") > 0, result


def logs(job):
    def logged():
        return [line.split()[-3] for line in job.ask("logs").wait().ok().lines if line.endswith(" is up")]

    job.until(lambda: logged() == list(map(str, job.start.own)), "the logs to be whole")


def followed_logs(job):
    job.follower = job.ask("logs", "-f").wait_for(" is up", len(job.start.own))
    for rank in RANKS:
        job.cli.write("", f"speak.{rank}")
    job.follower.wait_for(" speaks", len(job.start.own))


def passing(number):
    def control(job):
        job.signal(number)
        job.until(
            lambda: all(number.name in diary for diary in job.diaries), f"every rank to get {number.name}"
        )
        return [number.name]

    return control


def ctrl_z(job, seconds=0):
    def stopped(processes):
        return {one.status() == psutil.STATUS_STOPPED for one in processes}

    suspended = job.chosen_rankruns()
    for one in suspended:
        one.send_signal(signal.SIGTSTP)
    job.until(lambda: stopped(suspended + job.ranks) == {True}, "every rank to be suspended")
    time.sleep(seconds)
    for one in suspended:
        one.resume()
    job.until(lambda: stopped(job.ranks) == {False}, "every rank to go on")


def debugger(job):
    for rank in RANKS:
        job.cli.write("", f"break.{rank}")
        if rank in job.start.debugged:
            job.expect(f"(Pdb rank {rank}) ")
            os.write(job.terminal, b"p answer\nc\n")
            job.expect(str(4200 + rank))
        else:
            job.until(lambda: f"rank {rank} goes on past" in job.output, "it says why not")  # noqa: B023
        job.until(lambda: "went on" in job.diaries[rank], "the rank goes on")  # noqa: B023
    return ["went on"]


HARMLESS = [
    *(passing(signal.SIGUSR1), passing(signal.SIGUSR2)),
    *(ps, top, stacks, native_stacks, logs, followed_logs, ctrl_z, debugger),
]


def test_the_harmless_controls_and_then_stop(job):
    job.begin()
    expected = [line for control in HARMLESS for line in control(job) or ()]
    assert job.ask("stop").wait().ok().stdout.startswith("Stopped job")
    job.end(128 + signal.SIGTERM)
    assert job.diaries == [[*expected, "SIGTERM"]] * len(RANKS)
    job.follower.wait().ok()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda one: one.name)
def test_a_signal_that_stops_the_job_reaches_each_rank_once(job, number):
    job.begin()
    job.signal(number)
    job.end(128 + number)
    assert job.diaries == [[number.name]] * len(RANKS)


def test_a_warning_makes_preempted_true_at_one_call(job):
    job.begin(args=["poll"])
    job.signal(signal.SIGUSR1)
    job.end(128 + signal.SIGUSR1)
    [[line], *others] = job.diaries
    assert line.startswith("saved at call") and others == [[line]] * 2


@pytest.mark.parametrize("job", starts("coordinator"), indirect=True)
def test_a_joined_node_can_be_listed_looked_at_and_stopped_from_its_own_host(job):
    job.begin()
    job.start = job.start._replace(coordinator="node2")
    [listed] = job.until(lambda: job.listed("node"), "ps to list the node")
    [rank] = listed["ranks"]
    assert (listed["state"], rank["rank"]) == ("running", 2) and rank["memory_bytes"], listed
    assert job.ask("stacks").wait().ok().stdout.startswith("Rank 2 is at script.py:")
    assert "rank 2 is up" in job.ask("logs").wait().ok().stdout
    assert job.ask("stop").wait().ok().stdout.startswith("Stopped node")
    job.end(128 + signal.SIGTERM)
    assert job.diaries == [["SIGTERM"]] * len(RANKS)


def test_a_forced_stop_gives_no_grace(job):
    job.begin("--grace=600", args=["stubborn"])
    job.await_listing()
    job.ask("stop", "--force").wait().ok()
    job.end(128 + signal.SIGINT)


@pytest.mark.parametrize("job", starts("coordinator", "follower"), indirect=True)
def test_a_joined_job_outlasts_its_limits_while_it_is_suspended(job):
    job.begin("--node-timeout=3")
    ctrl_z(job, 4.5)
    passing(signal.SIGUSR2)(job)
    job.signal(signal.SIGTERM)
    job.end(128 + signal.SIGTERM)


@pytest.mark.parametrize("job", starts("follower"), indirect=True)
def test_a_joined_job_ends_when_a_suspended_node_is_killed(job):
    job.begin()
    [follower] = job.chosen_rankruns()
    follower.send_signal(signal.SIGTSTP)
    job.until(lambda: all(one.status() == psutil.STATUS_STOPPED for one in job.ranks), "it to be suspended")
    follower.kill()
    assert job.commands[0].wait().returncode == 125
    assert job.diaries[:2] == [["SIGTERM"]] * 2
