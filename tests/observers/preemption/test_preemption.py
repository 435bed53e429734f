"""rankrun.preempted()."""

import os
import signal
import sys

import pytest

LOOP = """
import os, sys, time, rankrun
rank = int(os.environ.get("RANK", 0))
calls = 0
while True:
    calls += 1
    if rankrun.preempted():
        break
    if calls == 1:
        print("polling")
    time.sleep(0.002 * rank)
assert rankrun.preempted()
print("stopped at", calls)
"""
# Ranks that wait for each other at every step, as a collective makes them.
IN_STEP = """
import os, time, rankrun
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
counters = [os.open(f"count{n}", os.O_RDWR | os.O_CREAT) for n in range(size)]
calls = 0
while not rankrun.preempted():
    calls += 1
    os.write(counters[rank], b"x")
    while any(os.fstat(fd).st_size < calls for fd in counters):
        time.sleep(0.0005)
    if calls == 1:
        print("polling")
print("stopped at", calls)
"""


def stops(result):
    return [line for line in result.lines if line.startswith("stopped")]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("whom", ["rankrun", "every process", "one rank"])
def test_all_ranks_stop_at_one_call(cli, number, whom):
    job = cli.start("-n", 3, "--max-restarts", 2, "--log-dir", "logs", cli.write(IN_STEP)).wait_for(
        "polling", 3
    )
    below = [process.pid for process in job.descendants()]
    for pid in {"rankrun": [job.pid], "every process": [*below, job.pid], "one rank": below[-1:]}[whom]:
        os.kill(pid, number)
    result = job.wait()
    assert len(stops(result)) == 3 and len(set(stops(result))) == 1, result
    report = cli.report()
    assert (result.returncode, report["status"], report["attempts"]) == (128 + number, "interrupted", [])
    assert [rank["exit_code"] for rank in report["ranks"]] == [0, 0, 0]


def test_ranks_that_run_at_different_speeds_agree_too(cli):
    job = cli.start("-n", 2, cli.write(LOOP.replace("0.002 * rank", "0.001 * (rank + 1)"))).wait_for(
        "polling", 2
    )
    job.signal(signal.SIGUSR1)
    result = job.wait()
    assert len(stops(result)) == 2 and len(set(stops(result))) == 1, result


def test_a_rank_that_has_not_called_yet_is_included(cli):
    source = """
        import os, time, rankrun
        if os.environ["RANK"] == "1":
            print("late")
            while not os.path.exists("saving"):
                time.sleep(0.01)
        calls = 1
        while not rankrun.preempted():
            calls += 1
            if calls == 2:
                print("polling")
            time.sleep(0.01 if os.environ["RANK"] == "0" else 0)
        open("saving", "w").close()
        print("stopped at", calls)
    """
    job = cli.start("-n", 2, cli.write(source)).wait_for("polling").wait_for("late")
    job.signal(signal.SIGTERM)
    result = job.wait()
    assert len(stops(result)) == 2 and len(set(stops(result))) == 1, result


def test_a_job_that_does_not_stop_is_killed_after_its_grace(cli):
    source = "import time, rankrun\nrankrun.preempted(); print('polling'); time.sleep(600)"
    job = cli.start("--grace", 0.5, "--log-dir", "logs", cli.write(source)).wait_for("polling")
    job.signal(signal.SIGUSR1)
    assert job.wait().returncode == 128 + signal.SIGUSR1
    assert cli.report()["ranks"][0]["signal"] == signal.SIGKILL


@pytest.mark.parametrize("handler", ["", "signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))"])
def test_after_a_failure_ranks_still_stop_at_once(cli, handler):
    source = f"""
        import os, signal, sys, time, rankrun
        {handler}
        rankrun.preempted()
        if os.environ["RANK"] == "1":
            open("ready", "w").close()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        raise ValueError
    """
    assert cli.run("-n", 2, "--grace", 600, "--log-dir", "logs", cli.write(source)).returncode == 1
    peer = cli.report()["ranks"][1]
    assert (peer["exit_code"], peer["signal"]) == ((9, None) if handler else (None, signal.SIGTERM))


def test_after_a_failure_a_handler_set_after_the_first_call_runs_once(cli):
    script = cli.write("""
        import os, signal, time, rankrun
        rankrun.preempted()
        signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        if os.environ["RANK"] == "0":
            open("ready", "w").close()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        raise ValueError
    """)
    assert cli.run("-n", 2, "--grace", 2, script)[:2] == (1, "saving\n")


def test_a_warning_that_reaches_a_rank_as_it_exits_is_no_failure(cli):
    script = cli.write("""
        import os, signal, rankrun

        class Late:
            def __del__(self, kill=os.kill, pid=os.getpid()):
                kill(pid, 15)

        late = Late()
        while not rankrun.preempted():
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    result = cli.run("--log-dir=logs", script)
    assert (cli.report()["status"], cli.report()["ranks"][0]["exit_code"]) == ("interrupted", 0), result


def test_ctrl_c_is_no_preemption(cli):
    job = cli.start("-n", 2, cli.write(LOOP)).wait_for("polling", 2)
    job.signal(signal.SIGINT)
    result = job.wait()
    assert result.returncode == 130 and not stops(result)


def test_a_job_that_finishes_without_having_seen_it_has_succeeded(cli):
    source = """
        import os, time, rankrun
        rankrun.preempted(); print("polling")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    job = cli.start(cli.write(source)).wait_for("polling")
    job.signal(signal.SIGUSR1)
    (cli.folder / "go").touch()
    job.wait().ok()


def test_a_pool_can_still_end_its_workers(cli):
    source = """
        import multiprocessing, time, rankrun
        rankrun.preempted()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        worker.start(); worker.terminate(); worker.join()
        print(worker.exitcode, rankrun.preempted())
    """
    assert cli.run(cli.write(source)).ok().lines == ["-15 False"]


def test_a_plain_process_hears_the_signal_itself(cli):
    job = cli.start("-u", cli.write(LOOP), command=[sys.executable]).wait_for("polling")
    job.signal(signal.SIGTERM)
    assert len(stops(job.wait().ok())) == 1
