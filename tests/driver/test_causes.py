"""Failures beyond the table of faults: several at once, odd ones, and how they read."""

import sys

import pytest

LEFT_EARLY = "left with status 0 while the others still needed it"
BEGIN = """
    import os, signal, sys, time
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.makedirs("arrived", exist_ok=True)
    open(f"arrived/{rank}", "w").close()
    while len(os.listdir("arrived")) < size:
        time.sleep(0.005)
"""


def fail(cli, ranks, source, *words):
    result = cli.run("-n", ranks, "--log-dir=logs", *words, cli.write(BEGIN + source))
    assert result.returncode == cli.report()["exit_code"] != 0, result
    assert len(result.stderr[result.stderr.rindex("rankrun: job") :].splitlines()) <= 40, result
    return result, sorted((cause["ranks"], cause["message"]) for cause in cli.report()["causes"])


def test_the_report_reads_as_designed(cli):
    source = """
    def step():
        raise ValueError("bad batch 4217")
    step() if rank == 2 else time.sleep(600)
    """
    result, _ = fail(cli, 4, source)
    first, *body, last = result.stderr.splitlines()
    assert first.startswith("rankrun: job failed after ")
    assert first.endswith(f" s. Root cause: rank 2 on {cli.report()['ranks'][2]['host']} raised ValueError")
    assert body[-4:] == [
        '  File "script.py", line 9, in step',
        '    raise ValueError("bad batch 4217")',
        "ValueError: bad batch 4217",
        "",
    ]
    assert last == f"Ranks 0-1,3 were stopped. Logs: {cli.folder}/logs"


def test_identical_failures_appear_once_and_independent_ones_all(cli):
    result, causes = fail(cli, 5, "    {}['key'] if rank == 2 else 1 / 0")
    assert causes == [([0, 1, 3, 4], "ZeroDivisionError: division by zero"), ([2], "KeyError: 'key'")]
    assert result.stderr.count("division by zero") == 1 and "ranks 0-1,3-4" in result.stderr


@pytest.mark.parametrize(
    ("ranks", "source"),
    [
        (16, "raise ValueError(f'shard {rank}')"),
        (16, "raise type(f'Error{chr(65 + rank)}', (Exception,), {})('shard')"),
        (2, "raise ValueError('shard\\n' * 100_000)"),
        (2, "raise ValueError('shard' * 2_000_000)"),
        (2, "shard = lambda: other()\n    other = lambda: shard()\n    shard()"),
    ],
    ids=["messages", "types", "lines", "width", "recursion"],
)
def test_any_failure_fits_one_screen(cli, ranks, source):
    result, _ = fail(cli, ranks, f"    {source}", "--preload=json")
    assert len(result.stderr) < 5000 and "shard" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("raise OSError('\\udcff é')", 1, "OSError: \udcff é"),
        ("raise type('Odd', (Exception,), {'__str__': lambda _: 1 / 0})", 1, "Odd: <unprintable>"),
        ("sys.stdout.close(); sys.stderr.close(); raise EOFError", 1, "EOFError"),
        ("sys.excepthook = lambda *_: 1 / 0; raise EOFError", 1, "EOFError"),
        ("sys.exit(-1)", 255, "exited with code 255"),
        ("os.execvp('sh', ['sh', '-c', 'exit 5'])", 5, "exited with code 5"),
        ("os.closerange(3, 1000); sys.exit(6)", 6, "exited with code 6"),
        ("import atexit; atexit.register(os._exit, 4); sys.exit()", 4, "exited with code 4"),
        ("os.kill(os.getpid(), signal.SIGRTMIN + 1)", 163, "was killed by signal 35"),
    ],
)
def test_odd_ways_to_fail(cli, source, code, message):
    result, causes = fail(cli, 2, f"    if rank == 1: {source}\n    time.sleep(600)")
    assert (result.returncode, causes) == (code, [([1], message)])


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups are new in Python 3.11")
def test_an_exception_group_keeps_its_shape(cli):
    result, _ = fail(cli, 1, "    raise ExceptionGroup('both', [ValueError(1), KeyError(2)])")
    assert '\n  |   File "script.py"' in result.stderr and "\n    | KeyError: 2\n" in result.stderr, result


def test_a_thread_that_never_ends_does_not_hide_the_failure(cli):
    source = """
    import threading
    threading.Thread(target=time.sleep, args=[600]).start()
    assert rank == 0
    """
    assert fail(cli, 2, source, "--grace=0.2")[1] == [([1], "AssertionError")]


def test_a_peer_that_fails_while_it_is_stopped_is_not_blamed(cli):
    source = "    assert rank == 0\n    time.sleep(600)"
    handler = "    import signal; signal.signal(signal.SIGTERM, lambda *_: 1 / 0)"
    result = cli.run("-n", 2, "--log-dir=logs", "--grace=1", cli.write(handler + BEGIN + source))
    assert [cause["ranks"] for cause in cli.report()["causes"]] == [[1]], result


def test_a_failure_of_the_programs_own_child_is_no_failure_of_the_rank(cli):
    source = "    os.wait() if os.fork() else 1 / 0"
    assert "ZeroDivisionError" in cli.run("-n", 2, cli.write(BEGIN + source)).ok().stderr


def test_ranks_that_need_nobody_may_end_at_different_times(cli):
    assert cli.run("-n", 3, cli.write(BEGIN + "    time.sleep(rank * 0.7)")).ok().stderr == ""


def test_a_command_that_fails_is_shown_with_its_last_words(cli):
    script = "[ $RANK = 1 ] || exec sleep 600; echo no such disk >&2; exit 42"
    result = cli.run("-n", 3, "--no-python", "sh", "-c", script)
    report = result.stderr.partition("rankrun: job failed")[2]
    assert result.returncode == 42 and "rank 1 on" in report and "no such disk" in report, result


@pytest.mark.slow
def test_a_timeout_names_the_line_of_each_rank_whatever_its_state(cli):
    source = """
    import ctypes
    if rank == 0:
        time.sleep(600)
    if rank == 1:
        ctypes.PyDLL(None).sleep(600)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)
    while True: abs(rank)
    """
    result, causes = fail(cli, 4, source, "--timeout=3", "--preload=ctypes")
    assert (result.returncode, [ranks for ranks, _ in causes]) == (124, [[0], [1], [2], [3]])
    for line in (10, 12, 14, 15):
        assert f"line {line}" in result.stderr or f"script.py:{line}" in result.stderr, result


@pytest.mark.slow
@pytest.mark.torch
def test_a_rank_that_leaves_before_the_group_exists(cli):
    source = """
    import torch.distributed as dist
    if rank != 1:
        dist.init_process_group("gloo")
    """
    result, _ = fail(cli, 3, source, "--preload=torch")
    assert [(cause["kind"], cause["ranks"]) for cause in cli.report()["causes"]] == [("left_early", [1])], (
        result
    )


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("call", ["dist.barrier(pair)", "dist.recv(torch.ones(1), 1)"])
def test_a_finished_rank_that_nobody_needed_has_not_left_early(cli, call):
    source = f"""
    import datetime, torch, torch.distributed as dist
    limit = datetime.timedelta(seconds=30)  # too short for a deadlock to be proven first
    dist.init_process_group("gloo", timeout=limit)
    pair = dist.new_group([0, 1], limit)
    open(f"pid{{rank}}", "w").write(str(os.getpid()))
    dist.barrier()
    while rank < 2 and os.path.exists("/proc/" + open("pid2").read()):
        time.sleep(0.01)
    if rank == 0:
        {call}
    """
    assert fail(cli, 3, source, "--preload=torch")[1] == [([1], LEFT_EARLY)]


@pytest.mark.slow
@pytest.mark.torch
def test_a_rank_has_left_early_though_its_forked_worker_held_its_connections_for_a_while(cli):
    source = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if rank == 1:
        os._exit(0) if os.fork() else (time.sleep(3), os._exit(0))
    dist.barrier()
    """
    assert fail(cli, 2, source, "--preload=torch")[1] == [([1], LEFT_EARLY)]
