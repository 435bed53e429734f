"""--max-restarts on one machine."""

import os
import signal
import socket
from unittest import mock

import pytest
from support.waiting import alive

import rankrun
from rankrun._driver.restarts import RestartLoop

HEAD = """
import os, signal, subprocess, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def script(cli, body):
    return cli.write(HEAD + body)


@pytest.mark.parametrize("fault", ["raise ValueError('x')", "os._exit(3)", "os.kill(os.getpid(), 9)"])
def test_a_failed_attempt_is_followed_by_another_and_kept(cli, fault):
    body = f"""
print("attempt", attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"])
if attempt < 2:
    if rank == 1:
        {fault}
    time.sleep(600)
"""
    result = cli.run("-n", 2, "--max-restarts", 5, "--log-dir", "logs", script(cli, body)).ok()
    assert result.lines.count("attempt 2 5") == 2
    assert "attempt 1 failed" in result.stderr and "Restart 2 of 5 follows" in result.stderr
    report = cli.report()
    assert (report["status"], report["causes"], len(report["attempts"])) == ("ok", [], 2)
    for number, attempt in enumerate([*report["attempts"], report]):
        with open(attempt["ranks"][1]["log"]) as log:
            assert log.readline() == f"attempt {number} 5\n"
    assert [[cause["ranks"] for cause in attempt["causes"]] for attempt in report["attempts"]] == [[[1]]] * 2


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("port", [(), ("--master-port", 29731)], ids=["any-port", "fixed-port"])
def test_each_attempt_has_a_fresh_store_and_comes_from_one_template(cli, port):
    cli.write("import os; open('imports', 'a').write('x')", "heavy.py")
    body = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
assert store.add(f"seen/{rank}", 1) == 1
total = torch.ones(1)
dist.all_reduce(total)
if attempt < 3 and rank == attempt % 2:
    os._exit(1)
dist.barrier()
print(attempt, total.item())
"""
    result = cli.run("-n", 3, "--max-restarts", 3, "--preload", "heavy", *port, script(cli, body)).ok()
    assert result.lines == ["3 3.0"] * 3
    assert (cli.folder / "imports").read_text() == "x"


def test_descendants_are_gone_before_the_next_attempt(cli):
    body = """
if attempt == 0:
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("pid", "w").write(str(child.pid))
    sys.exit(1)
print(os.path.exists(f"/proc/{open('pid').read()}"))
"""
    assert cli.run("--max-restarts", 1, script(cli, body)).ok().lines == ["False"]


def test_when_restarts_run_out_the_last_cause_is_shown_with_the_first(cli):
    body = "raise (KeyError('first') if attempt == 0 else ValueError('last'))"
    result = cli.run("--max-restarts", 2, "--log-dir", "logs", script(cli, body))
    last = result.stderr[result.stderr.rindex("rankrun: job failed") :]
    assert result.returncode == 1 and "raised ValueError" in last
    assert "attempt 3" in last and "raised KeyError: 'first'" in last
    assert [attempt["status"] for attempt in cli.report()["attempts"]] == ["failed"] * 2


def test_a_first_cause_like_the_last_is_not_repeated(cli):
    result = cli.run("--max-restarts", 1, script(cli, "sys.exit(4)"))
    assert result.returncode == 4 and "differently" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_never_restarts(cli, number):
    job = cli.start("--max-restarts", 3, "--log-dir", "logs", script(cli, "print('up'); time.sleep(600)"))
    job.wait_for("up").signal(number)
    assert job.wait().returncode == 128 + number
    assert cli.report()["attempts"] == []


def test_the_time_limit_is_for_all_attempts_together(cli):
    body = "time.sleep(0.2); sys.exit(1)"
    result = cli.run("--max-restarts", 1000, "--timeout", 1.5, "--log-dir", "logs", script(cli, body))
    assert result.returncode == 124, result
    assert cli.report()["status"] == "timeout"


def test_a_program_that_cannot_start_is_not_tried_again(cli):
    result = cli.run("--max-restarts", 3, "--log-dir", "logs", "--no-python", "./absent")
    assert result.returncode == 125 and cli.report()["attempts"] == []


def test_a_killed_agent_is_replaced(cli):
    body = "print(attempt, os.getppid())\nif attempt == 0: time.sleep(600)"
    job = cli.start("--max-restarts", 1, "--log-dir", "logs", script(cli, body)).wait_for("\n")
    agent = int(job.stdout.split()[1])
    assert agent in [process.pid for process in job.descendants()]
    os.kill(agent, signal.SIGKILL)
    job.wait().ok()
    first = cli.report()["attempts"][0]
    assert first["causes"][0]["kind"] == "node_lost" and not alive(first["ranks"][0]["pid"])


@pytest.mark.torch
@pytest.mark.proof
def test_a_proven_deadlock_restarts(cli):
    body = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if attempt == 0 and rank == 0:
    dist.broadcast(torch.ones(1), 1)
dist.all_reduce(torch.ones(1))
"""
    cli.run("-n", 2, "--max-restarts", 1, "--log-dir", "logs", script(cli, body)).ok()
    assert [attempt["status"] for attempt in cli.report()["attempts"]] == ["deadlock"]


@pytest.mark.slow
def test_a_hang_limit_restarts(cli):
    body = "time.sleep(600 if attempt == 0 else 0)"
    cli.run("-n", 2, "--max-restarts", 1, "--hang-timeout", 3, "--log-dir", "logs", script(cli, body)).ok()
    assert [attempt["status"] for attempt in cli.report()["attempts"]] == ["timeout"]


def test_a_launcher_returns_only_the_last_attempts_values():
    def work():
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0 and os.environ["RANK"] == "1":
            raise ValueError("once")
        return attempt

    assert rankrun.Launcher(3, backend=None, max_restarts=1, timeout=60).run(work) == [1, 1, 1]


def test_many_restarts_keep_memory_and_descriptors_flat(cli):
    body = """
import psutil
if rank == 0 and attempt in (10, 60):
    agent = psutil.Process().parent()
    driver = agent.parent().parent()
    print(*[figure for one in (agent, driver) for figure in (one.num_fds(), one.memory_info().rss >> 20)])
sys.exit(attempt < 60)
"""
    words = ("--max-restarts", 60, "--preload", "psutil", script(cli, body))
    early, late = ([*map(int, line.split())] for line in cli.run(*words).ok().stdout.splitlines())
    assert all(after - before <= 3 for before, after in zip(early, late, strict=True)), (early, late)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--max-restarts", "-1"), "--max-restarts must be"),
        (("--nnodes", "3:2"), "MIN above its MAX"),
        (("--nnodes", "0"), "at least 1"),
        (("--nnodes", "3", "--hosts", "a,b"), "Name more hosts"),
        (("--keep-warm", "-1"), "--keep-warm must be"),
        (("--keep-warm", "5", "--via", "mpi"), "cannot keep imports over mpi"),
        (("--keep-warm", "5", "--via", "slurm", "--hosts", "a,b"), "inside salloc"),
    ],
)
def test_bad_options_are_refused_at_once(cli, words, said):
    result = cli.run(*words, "--dry-run", "-c", "pass")
    assert result.returncode == 2 and said in result.stderr, result


def test_a_busy_port_is_not_taken_for_a_process_limit(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = ("--master-addr", "127.0.0.1", "--master-port", taken.getsockname()[1])
        result = cli.run("--nnodes", 2, "--node-rank", 0, *place, "-c", "pass")
    assert result.returncode == 125 and "port" in result.stderr and "ulimit" not in result.stderr, result


def test_a_signal_while_other_nodes_take_their_leave_changes_nothing():
    gatherer, outcomes = mock.Mock(planned=[], **{"cancel.return_value": []}), []
    context = mock.Mock(**{"clock.now.return_value": 1.0, "observers.take_signal.return_value": False})
    context.observers.findings = {}
    restarts = RestartLoop(context, outcomes.append, gatherer)
    restarts.expire()
    restarts.signal(signal.SIGINT)
    for call in gatherer.announce.call_args_list:
        call.args[2]()
    assert [outcome.report.status for outcome in outcomes] == ["timeout"]


def test_an_unfinished_line_does_not_run_into_the_next_attempts(cli):
    code = "import os; n = os.environ['TORCHELASTIC_RESTART_COUNT']; print(n, end=''); exit(n == '0')"
    assert cli.run("--max-restarts", 1, "-c", code).ok().stdout == "0\n1"
