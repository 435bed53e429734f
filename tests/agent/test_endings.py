"""However a job ends, its ranks get what they were promised and nothing of it lives on."""

import os
import signal

import psutil
import pytest
from support.waiting import alive, until

NEVER = 600  # a grace that would outlast the test's deadline

# Each rank has a grandchild in a session of its own, which holds the rank's output open.
WITH_DAEMONS = """
    import os, signal, subprocess, sys, time
    subprocess.run(["sh", "-c", "setsid sleep 600 &"])
    subprocess.Popen(["sleep", "600"])
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.01)
    sys.exit(int(sys.argv[1]))
"""
# The ranks sleep in short steps, since Python misses a signal that comes just as a sleep begins.
STUBBORN = """
    import os, signal, time
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os.write(1, b"refused\\n"))
    print("ready")
    while True:
        time.sleep(0.05)
"""
SAVING = """
    import os, signal, sys, time
    def save(number, _):
        time.sleep(0.3)
        print("saved on", signal.Signals(number).name)
        sys.exit(0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, save)
    print("ready")
    while True:
        time.sleep(0.05)
"""
STARTS = pytest.mark.parametrize("start", ["--preload=json", "--cold"])


def running(cli, source, *words, args=(), **options):
    return cli.start("-n", 2, "--log-dir=logs", *words, cli.write(source), *args, **options).wait_for(
        "ready", 2
    )


def helper(job, name):
    guardian = until(psutil.Process(job.pid).children, "the guardian")[0]
    agent = until(guardian.children, "the agent")[0]
    if name == "template":
        return until(agent.children, "the template")[0]
    return {"driver": psutil.Process(job.pid), "guardian": guardian, "agent": agent}[name]


@STARTS
@pytest.mark.parametrize(("code", "leftovers"), [(0, "kill"), (3, "keep")])
def test_daemons_end_with_the_job(cli, start, code, leftovers):
    job = running(cli, WITH_DAEMONS, start, f"--leftovers={leftovers}", args=[code])
    family = job.descendants()
    assert [process.name() for process in family].count("sleep") >= 2
    (cli.folder / "go").touch()
    assert job.wait().returncode == code
    assert not any(map(alive, family))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_gives_the_ranks_time_to_save(cli, number):
    job = running(cli, SAVING)
    os.killpg(job.pid, number)  # as a terminal does
    result = job.wait()
    assert result.returncode == 128 + number, result
    assert result.stdout.count(f"saved on {number.name}") == 2
    report = cli.report()
    assert (report["status"], report["exit_code"], report["causes"]) == ("interrupted", 128 + number, [])


@STARTS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_ranks_without_a_handler_and_their_daemons_quietly(cli, start, number):
    job = running(cli, WITH_DAEMONS, start, f"--grace={NEVER}", args=[0])
    job.signal(number)
    result = job.wait()
    assert result.returncode == 128 + number, result
    assert len(result.stderr.splitlines()) == 1 and "interrupted" in result.stderr, result


def test_a_signal_to_every_process_blames_nobody(cli):
    """As a scheduler sends it. The ranks may well die before rankrun has heard."""
    job = running(cli, WITH_DAEMONS, args=[0])
    for process in [*reversed(job.descendants()), psutil.Process(job.pid)]:
        process.terminate()
    assert job.wait().returncode == 143
    assert (cli.report()["status"], cli.report()["causes"]) == ("interrupted", [])


def test_a_rank_that_ignores_the_signal_is_killed_after_the_grace(cli):
    job = running(cli, STUBBORN, "--grace=1")
    job.signal(signal.SIGTERM)
    result = job.wait()
    assert (result.returncode, result.stdout.count("refused")) == (143, 2)
    assert [rank["signal"] for rank in cli.report()["ranks"]] == [signal.SIGKILL] * 2


def test_a_second_ctrl_c_kills_at_once(cli):
    job = running(cli, STUBBORN, f"--grace={NEVER}")
    job.signal(signal.SIGINT)
    job.wait_for("refused", 2).signal(signal.SIGINT)
    assert job.wait().returncode == 130


def test_after_a_failure_a_stubborn_peer_is_killed_and_not_blamed(cli):
    job = running(cli, STUBBORN, "--grace=0.2")
    helper(job, "agent").children()[0].kill()
    assert job.wait().returncode == 137
    assert [len(cause["ranks"]) for cause in cli.report()["causes"]] == [1]
    assert "was still running when the grace ended, and got SIGKILL" in job.stderr.splitlines()[-1]


def test_a_stopped_rank_gets_to_save_too(cli):
    job = running(cli, SAVING, f"--grace={NEVER}")
    helper(job, "agent").children()[0].suspend()
    job.signal(signal.SIGTERM)
    assert job.wait().stdout.count("saved on SIGTERM") == 2


def test_a_shell_scripts_children_get_the_signal(cli):
    script = cli.write(SAVING)
    words = ["-n", 2, f"--grace={NEVER}", "--no-python", "sh", "-c", f"python3 {script}; echo never"]
    job = cli.start(*words).wait_for("ready", 2)
    job.signal(signal.SIGTERM)
    assert job.wait().lines == ["ready"] * 2 + ["saved on SIGTERM"] * 2


def test_a_daemon_that_ignores_sigterm_and_forks_is_ended(cli, no_leaks):
    daemon = "trap '' TERM; touch ready; for i in $(seq 500); do (setsid sleep 600 &); sleep 0.02; done"
    rank = 'setsid sh -c "$0" & until [ -e ready ]; do sleep 0.01; done'
    cli.run("--grace=0.3", "--leftovers=kill", "--no-python", "sh", "-c", rank, daemon).ok()
    assert no_leaks.end_leaked_processes() == []


@STARTS
@pytest.mark.parametrize("name", ["driver", "guardian", "agent"])
def test_sigkill_of_rankrun_or_a_helper_skips_the_grace(cli, no_leaks, start, name):
    source = WITH_DAEMONS.replace("print(", "signal.signal(signal.SIGTERM, signal.SIG_IGN); print(")
    job = running(cli, source, start, f"--grace={NEVER}", args=[0])
    helper(job, name).kill()
    result = job.wait()
    assert no_leaks.end_leaked_processes() == []
    if name != "driver":
        assert result.returncode == 125 and "Traceback" not in result.stderr, result
        assert (cli.report()["status"], cli.report()["causes"][0]["kind"]) == ("error", "node_lost")


def test_sigkill_of_the_whole_process_group(cli, no_leaks):
    job = running(cli, WITH_DAEMONS, args=[0])
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert no_leaks.end_leaked_processes() == []


def importing(cli):
    """A job that is still in its imports, one of which has started a daemon."""
    cli.write(
        "import os, time; os.system('setsid sleep 600 & touch importing'); time.sleep(600)", "lib/slow.py"
    )
    job = cli.start("-n", 2, f"--grace={NEVER}", "--preload=slow", "-c", "", env={"PYTHONPATH": "lib"})
    until((cli.folder / "importing").exists, "the import to begin")
    return job


@pytest.mark.parametrize("name", ["driver", "guardian", "agent", "template"])
def test_sigkill_during_the_imports(cli, no_leaks, name):
    job = importing(cli)
    helper(job, name).kill()
    result = job.wait()
    assert result.returncode == (-9 if name == "driver" else 125), result
    assert no_leaks.end_leaked_processes() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_imports(cli, number):
    job = importing(cli)
    job.signal(number)
    result = job.wait()
    assert result.returncode == 128 + number and "Traceback" not in result.stderr, result


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    ("processes", "start"), [(1, "--cold"), (2, "--cold"), (3, "--preload=json"), (6, "--cold")]
)
def test_a_signal_as_each_process_appears(cli, number, processes, start):
    job = cli.start("-n", 8, start, f"--grace={NEVER}", "-c", "import time\nwhile True: time.sleep(0.05)")
    until(lambda: len(job.descendants()) >= processes)
    job.signal(number)
    result = job.wait()
    assert result.returncode == (-9 if number == signal.SIGKILL else 128 + number), result
    assert "Traceback" not in result.stderr


COUNTING = """
    import os, signal, time
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("hup", signal.getsignal(signal.SIGHUP).name)
"""


@STARTS
def test_user_signals_are_passed_on_once(cli, start):
    job = running(cli, COUNTING, start)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        os.killpg(job.pid, number)
        job.wait_for(f"got {number}", 2)
    (cli.folder / "go").touch()
    assert [line for line in job.wait().ok().lines if "got" in line] == ["got 10"] * 2 + ["got 12"] * 2


@STARTS
def test_nohup_is_respected(cli, start):
    job = running(cli, COUNTING, start, prefix=["nohup"])
    for process in [psutil.Process(job.pid), *job.descendants()]:
        process.send_signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)  # once this has come through, so has the other
    job.wait_for("got", 2)
    (cli.folder / "go").touch()
    assert job.wait().ok().stdout.count("hup SIG_IGN") == 2


def test_ctrl_z_stops_the_ranks_too(cli):
    job = running(cli, COUNTING)
    ranks = helper(job, "agent").children()
    job.signal(signal.SIGTSTP)
    everyone = [*ranks, psutil.Process(job.pid)]
    until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in everyone), "all to stop")
    (cli.folder / "go").touch()
    job.signal(signal.SIGCONT)
    job.wait().ok()


def test_a_caller_that_ignores_sigchld(cli):
    prefix = ["env", "--ignore-signal=CHLD"]
    assert cli.run("-n", 2, "-c", "import os; os._exit(4)", prefix=prefix).returncode == 4
