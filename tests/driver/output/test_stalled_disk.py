"""A log folder that does not answer holds up the ranks' output, and nothing else."""

import os
import signal
import socket
import subprocess
import time

import psutil
import pytest
from support.waiting import until

# A stand-in for a file server that hangs: while the file `stall` exists, no call that names the log folder
# returns. Each such call from the thread that sends heartbeats is noted, as are those for the state folder.
SITE = """
    import os, sys, threading, time
    here = os.getcwd()

    def slow(call):
        def slowed(*args, **options):
            wait(None, args)
            return call(*args, **options)
        return slowed

    def wait(event, args):
        path = args[0] if args and isinstance(args[0], str) else ""
        if not path.startswith((f"{here}/logs", f"{here}/state")):
            return
        if threading.current_thread().name == "rankrun driver":
            open("on-the-loop", "a").write(f"{event} {args}\\n")
        while path.startswith(f"{here}/logs") and os.access("stall", os.F_OK):
            open("stalled", "w").close()
            time.sleep(0.02)

    if sys.orig_argv[1].endswith("rankrun"):
        sys.addaudithook(wait)
        os.stat, os.lstat, os.statvfs = map(slow, (os.stat, os.lstat, os.statvfs))
"""
SH = ["--no-python", "sh", "-c"]


@pytest.fixture
def env(cli):
    cli.write(SITE, "site/sitecustomize.py")
    yield {"PYTHONPATH": str(cli.folder / "site"), "XDG_STATE_HOME": str(cli.folder / "state")}
    noted = cli.folder / "on-the-loop"
    assert not noted.exists(), noted.read_text()


@pytest.mark.slow
def test_a_stall_outlasts_the_node_timeout_and_loses_nothing(cli, env):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        words = [
            "--nnodes=2",
            f"--master-port={reserved.getsockname()[1]}",
            "--node-timeout=3",
            "--redirects=1",
        ]
        words += [*SH, "touch up$RANK; until [ -e stall ]; do sleep 0.01; done; seq 8000000"]
        options = {"env": env, "stdout": subprocess.DEVNULL}
        jobs = [cli.start(f"--node-rank={n}", "--log-dir=logs", *words, **options) for n in (0, 1)]
        until(lambda: len(list(cli.folder.glob("up?"))) == 2, "the ranks to start")
    (cli.folder / "stall").touch()
    until((cli.folder / "stalled").exists, "the stall to begin")
    time.sleep(5)  # the stall itself
    assert all(psutil.Process(job.pid).memory_info().rss < 60 << 20 for job in jobs)
    assert "(running" in cli.run("ps", env=env).ok().stdout
    (cli.folder / "stall").unlink()
    assert [job.wait().ok().stderr for job in jobs] == ["", ""]
    whole = subprocess.run(["seq", "8000000"], capture_output=True, check=True, timeout=60).stdout
    assert [log.read_bytes() == whole for log in cli.folder.glob("logs/**/*.log")] == [True] * 4
    assert cli.report()["status"] == "ok"


@pytest.mark.parametrize("given", [[], ["--log-dir=logs"]])
def test_the_drivers_thread_never_touches_the_folders(cli, env, given):
    script = "echo out; until [ -e go ]; do sleep 0.01; done; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    job = cli.start(
        *given, "--max-restarts=1", "--tee=3", "--duplicate-stdout-filters=out", *SH, script, env=env
    )
    until(lambda: list(cli.folder.glob("state/rankrun/live/*.json")), "the job to be listed")
    (cli.folder / "go").touch()
    job.wait().ok()
    assert os.listdir(cli.folder / "state/rankrun/live") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [None, "touch stall; yes", "touch stall; echo last"], ids=["start", "middle", "end"]
)
def test_ctrl_c_ends_rankrun_during_a_stall(cli, env, script):
    if not script:
        (cli.folder / "stall").touch()
    job = cli.start("--log-dir=logs", *SH, script or "true", env=env, stdout=subprocess.DEVNULL)
    until((cli.folder / "stalled").exists, "the stall to begin")
    job.signal(signal.SIGINT)
    result = job.wait()
    assert result.returncode == 130 and "does not answer" in result.stderr, result
