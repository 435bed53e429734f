"""Nodes that each start their own rankrun, here all on the loopback."""

import signal
import socket
import sys

import pytest
from support.waiting import until

from rankrun._base.version import __version__
from rankrun._driver.join.vetting import protocol_of
from rankrun._observers.standard import standard_observers
from rankrun._wire import joining
from rankrun._wire import messages as m
from rankrun._wire.frames import Decoder, frames

CANDIDATE = joining.Candidate(
    __version__, "none", "--nnodes 2", 1, "b", 1, "127.0.0.1", protocol_of(standard_observers())
)
PLACE = "import os; print(*(os.environ[n] for n in 'RANK LOCAL_RANK GROUP_RANK WORLD_SIZE'.split()))"
UNTIL_GO = """
import os, sys, time
print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "of", os.environ["WORLD_SIZE"])
while not os.path.exists("go"):
    if os.environ["RANK"] == "0" and os.path.exists("fail"):
        os.unlink("fail")
        sys.exit(3)
    time.sleep(0.01)
"""


@pytest.fixture
def static(cli, port):
    def start(node_rank, *words, nodes=2, **how):
        flags = ("--nnodes", nodes, "--node-rank", node_rank, "--master-port", port)
        return cli.start(*flags, "--log-dir", f"logs{node_rank}", *words, **how)

    return start


@pytest.fixture
def elastic(cli, port):
    def start(name, nodes, *words, conf="last_call_timeout=0"):
        flags = ("--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{port}")
        return cli.start(*flags, "--rdzv-conf", conf, "--log-dir", name, *words, "-c", UNTIL_GO)

    return start


def connect(port):
    def attempt():
        try:
            return socket.create_connection(("127.0.0.1", port), timeout=60)
        except ConnectionRefusedError:
            return None

    return until(attempt, "the coordinator to listen")


def test_nodes_start_in_any_order_and_may_differ_in_size(static):
    jobs = {node: static(node, "--nproc-per-node", node + 1, "-c", PLACE, nodes=3) for node in (2, 0, 1)}
    assert [jobs[node].wait().ok().lines for node in range(3)] == [
        ["0 0 0 6"],
        ["1 0 1 6", "2 1 1 6"],
        ["3 0 2 6", "4 1 2 6", "5 2 2 6"],
    ]


def test_every_node_learns_the_cause_and_runs_its_own_program(static, cli):
    jobs = [static(0, "-c", "import time; time.sleep(600)"), static(1, "-c", "import sys; sys.exit(7)")]
    for node, job in enumerate(jobs):
        result, report = job.wait(), cli.report(f"logs{node}")
        assert result.returncode == 7 and "Root cause: rank 1 " in result.stderr
        assert [(cause["kind"], cause["ranks"]) for cause in report["causes"]] == [("exit", [1])]
        assert [rank["log"] is not None for rank in report["ranks"]] == [node == 0, node == 1]
        assert f"logs{node}" in report["job"]["command"]
    assert cli.report("logs1")["job"]["python"]


def test_nodes_may_share_a_log_folder(static, cli):
    for word in ("first", "second"):
        for job in [static(node, "--log-dir", "shared", "-c", f"print('{word}')") for node in (1, 0)]:
            job.wait().ok()
    assert [(cli.folder / f"shared/rank-{rank}.log").read_text() for rank in (0, 1)] == ["second\n"] * 2
    assert [log.read_text() for log in cli.folder.glob("shared/earlier/*/rank-*.log")] == ["first\n"] * 2


def test_a_launcher_gets_its_own_ranks_values_call_after_call(cli, port):
    source = f"""
        import os, sys, rankrun
        options = dict(nnodes=2, node_rank=int(sys.argv[1]), master_port={port}, nproc_per_node=2)
        with rankrun.Launcher(backend=None, **options) as launcher:
            for _ in range(3):
                print(launcher.run(lambda: os.environ["RANK"] + "!"))
    """
    jobs = [cli.start(cli.write(source), node, command=[sys.executable]) for node in (0, 1)]
    assert jobs[0].wait().ok().lines == ["['0!', '1!', None, None]"] * 3
    assert jobs[1].wait().ok().lines == ["[None, None, '2!', '3!']"] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rankrun_is_named_by_the_other(static, cli, victim):
    jobs = [static(node, "-c", UNTIL_GO) for node in (0, 1)]
    for job in jobs:
        job.wait_for("attempt")
    jobs[victim].signal(signal.SIGKILL)
    result = jobs[1 - victim].wait()
    assert result.returncode == 125 and "was lost" in result.stderr
    assert cli.report(f"logs{1 - victim}")["causes"][0]["kind"] == "node_lost"


@pytest.mark.parametrize("node", [0, 1])
def test_a_signal_to_one_node_stops_all(static, node):
    jobs = [static(node, "-c", UNTIL_GO) for node in (0, 1)]
    for job in jobs:
        job.wait_for("attempt")
    jobs[node].signal(signal.SIGTERM)
    assert [job.wait().returncode for job in jobs] == [143, 143]


@pytest.mark.slow
def test_one_nodes_time_limit_ends_the_job_with_every_ranks_place(static, cli):
    jobs = [static(0, "-c", UNTIL_GO), static(1, "--timeout", 6, "-c", UNTIL_GO)]
    assert [job.wait().returncode for job in jobs] == [124, 124]
    assert sorted(rank for cause in cli.report("logs1")["causes"] for rank in cause["ranks"]) == [0, 1]


def test_preemption_of_one_node_reaches_all(static):
    code = "import rankrun, time\nrankrun.preempted(); print('polling'); n = 0\n"
    code += "while not rankrun.preempted(): n += 1; time.sleep(0.005)\nprint('at', n)"
    jobs = [static(node, "-c", code) for node in (0, 1)]
    for job in jobs:
        job.wait_for("polling")
    jobs[1].signal(signal.SIGTERM)
    first, second = (job.wait() for job in jobs)
    assert first.lines == second.lines and first.lines[0].startswith("at ")
    assert first.returncode == second.returncode == 143


def test_a_node_that_never_joins_is_listed_with_the_address(static, port):
    jobs = [static(node, "--start-timeout", 3 if node == 0 else 60, "-c", "0", nodes=4) for node in (2, 0)]
    result = jobs[1].wait()
    assert result.returncode == 125 and f"had not joined 127.0.0.1:{port}" in result.stderr
    assert "node ranks 1,3 " in result.stderr or "node ranks 1-3 " in result.stderr


def test_an_absent_coordinator_is_named(static, port):
    result = static(1, "--start-timeout", 0.5, "-c", "0").wait()
    assert result.returncode == 125 and f"127.0.0.1:{port}" in result.stderr


def test_a_node_that_does_not_fit_is_turned_away_and_the_job_goes_on(static):
    leader, first = (static(node, "-c", PLACE, nodes=3) for node in (0, 1))
    for words, nodes, said in (((), 4, "--nnodes 3"), (("--rdzv-id", "other"), 3, "another job")):
        result = static(2, *words, "-c", PLACE, nodes=nodes).wait()
        assert result.returncode == 125 and said in result.stderr, result
    static(2, "-c", PLACE, nodes=3).wait().ok()
    assert (leader.wait().ok().lines, first.wait().ok().lines) == (["0 0 0 3"], ["1 0 1 3"])


def test_garbage_and_stalled_connections_are_dropped(static, port):
    leader = static(0, "-c", PLACE)
    with connect(port) as stalled, connect(port) as noisy, connect(port) as wrong:
        noisy.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wrong.sendall(b"".join(frames(joining.Candidate(*[None] * 7))))
        assert noisy.recv(1) == wrong.recv(1) == b""
        static(1, "-c", PLACE).wait().ok()
        assert stalled.recv(1) == b""
    leader.wait().ok()


@pytest.mark.parametrize(
    "message", [m.Failed(0, "exception", 1, "x", ""), m.Started("1", 1), m.FromRank(1, "x")]
)
def test_a_node_may_tell_only_its_own_ranks_status_and_is_sent_no_program(static, port, message):
    leader = static(0, "--env", "TOKEN=hidden", "-c", "import time; time.sleep(600)")
    with connect(port) as node:
        node.sendall(b"".join(frames(CANDIDATE)))
        decoder, heard = Decoder(payloads=False), b""
        while data := node.recv(4096):
            heard += data
            decoder.feed(data)
            while received := decoder.next():
                if isinstance(received[0], joining.Assign):
                    node.sendall(b"".join([*frames(m.Ready([])), *frames(message)]))
    assert b"hidden" not in heard and b"sleep" not in heard
    result = leader.wait()
    assert result.returncode == 125 and "does not accept" in result.stderr, result


def test_a_node_with_other_messages_is_told_so(static, port):
    leader = static(0, "-c", PLACE)
    with connect(port) as node:
        node.sendall(b"".join(frames(CANDIDATE._replace(protocol=""))))
        decoder = Decoder()
        while not (received := decoder.next()):
            data = node.recv(4096)
            assert data
            decoder.feed(data)
        assert "another build" in received[0].refusal
        static(1, "-c", PLACE).wait().ok()
    leader.wait().ok()


def test_a_report_in_many_parts_reaches_a_joined_node_whole(static, cli):
    code = "import os; raise ValueError(os.environ['RANK'] + 'x' * 5000)"
    cli.write(
        "from rankrun._driver.join import coordinator; coordinator._REPORT_PART = 100", "sitecustomize.py"
    )
    jobs = [static(node, "-c", code, env={"PYTHONPATH": str(cli.folder)}) for node in (0, 1)]
    assert [job.wait().returncode for job in jobs] == [1, 1]
    assert cli.report("logs0")["causes"] == cli.report("logs1")["causes"] != []


def test_all_nodes_restart_together(static, cli):
    jobs = [static(node, "--max-restarts", 1, "-c", UNTIL_GO) for node in (0, 1)]
    for job in jobs:
        job.wait_for("attempt 0")
    (cli.folder / "fail").touch()
    for job in jobs:
        job.wait_for("attempt 1 of 2")
    (cli.folder / "go").touch()
    for node, job in enumerate(jobs):
        assert "Restart 1 of 1" in job.wait().ok().stderr
        [first] = cli.report(f"logs{node}")["attempts"]
        assert first["causes"][0]["ranks"] == [0]
        with open(first["ranks"][node]["log"]) as log:
            assert log.readline() == "attempt 0 of 2\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_elastic_job_goes_on_without_a_lost_node(elastic, cli, port, number):
    leader = elastic("a", "2:3", "--max-restarts", 1, conf="last_call_timeout=600")
    connect(port).close()
    stays, leaves = (elastic(name, "2:3", "--max-restarts", 1) for name in "bc")
    leaves.wait_for("attempt 0 of 3").signal(number)
    assert leaves.wait().returncode in (-signal.SIGKILL, 143)
    for job in (leader, stays):
        job.wait_for("attempt 1 of 2")
    (cli.folder / "go").touch()
    assert leader.wait().returncode == stays.wait().returncode == 0
    assert cli.report("b")["attempts"][0]["causes"][0]["kind"] == "node_lost"


def test_a_late_node_is_taken_in_at_a_restart(elastic, cli):
    leader = elastic("a", "1:2", "--max-restarts", 1).wait_for("attempt 0 of 1")
    late = elastic("b", "1:2", "--max-restarts", 1).wait_for("next restart")
    (cli.folder / "fail").touch()
    late.wait_for("attempt 1 of 2")
    (cli.folder / "go").touch()
    assert leader.wait().returncode == late.wait().returncode == 0


def test_a_late_node_that_is_never_needed_ends_with_the_job(elastic, cli):
    leader = elastic("a", "1:2").wait_for("attempt 0 of 1")
    late = elastic("b", "1:2").wait_for("next restart")
    (cli.folder / "go").touch()
    assert "without needing this node" in late.wait().ok().stderr
    leader.wait().ok()


@pytest.mark.slow
def test_below_min_it_waits_and_then_says_who_is_missing(elastic, cli, port):
    leader = elastic("a", "2:2", "--max-restarts", 3, conf="join_timeout=6")
    connect(port).close()
    elastic("b", "2:2").wait_for("attempt 0").signal(signal.SIGKILL)
    result = leader.wait()
    assert result.returncode == 125 and "has not come back" in result.stderr
    assert cli.report("a")["causes"][0]["host"] == socket.gethostname()


def test_a_coordinator_replaces_its_own_agent_if_that_dies_while_it_waits(static, cli, port):
    leader = static(0, "-c", PLACE)
    connect(port).close()
    until(lambda: "waiting" in cli.run("ps", leader.pid).stdout, "it to wait")
    guardian, agent = until(lambda: len(found := leader.descendants()) == 2 and found, "its agent")
    until(lambda: agent.status() == "sleeping", "the agent to have said hello")
    agent.kill()
    until(lambda: not guardian.is_running(), "the loss to be noticed")
    assert static(1, "-c", PLACE).wait().ok().lines == ["1 0 1 2"]
    assert leader.wait().ok().lines == ["0 0 0 2"]


@pytest.mark.slow
def test_nodes_that_were_lost_on_one_host_are_not_also_said_never_to_have_come(elastic, cli, port):
    leader = elastic("a", "3", "--max-restarts", 1, conf="is_host=1,join_timeout=6")
    others = [elastic(name, "3", conf="is_host=0") for name in "bc"]
    for job in others:
        job.wait_for("attempt 0")
    for job in others:
        job.signal(signal.SIGKILL)
    assert leader.wait().returncode == 125
    assert {cause["message"].partition(":")[0] for cause in cli.report("a")["causes"]} == {
        "it was lost, and has not come back"
    }
