"""torchrun's flags in running jobs, where rankrun's answer needs no comparison."""

import json
import signal
import socket
import sys

import pytest

TALKER = """
    import os, sys
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    print(f"out {rank} {attempt}")
    sys.stderr.write(f"err {rank} {attempt}")
"""

WAITER = """
    import signal, sys, time

    def note(number, frame):
        print(f"got {signal.Signals(number).name}")
        if sys.argv[1:] != ["stay"]:
            sys.exit()

    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, note)
    print("ready")
    time.sleep(100)
"""


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.log")}


def test_a_plain_job_has_an_error_folder_and_leaves_none(cli):
    code = "import os; print(os.path.isdir(os.path.dirname(os.environ['TORCHELASTIC_ERROR_FILE'])))"
    assert cli.run("-n", 2, "--log-dir", "logs", "-c", code).ok().lines == ["True", "True"]
    assert sorted(path.name for path in cli.folder.glob("logs/[!.]*")) == [
        "rank-0.log",
        "rank-1.log",
        "report.json",
    ]


def test_each_attempt_has_its_folder_and_unfinished_lines_are_kept(cli):
    script = cli.write(TALKER + "    sys.exit(attempt == '0')\n")
    words = ("--max-restarts", 1, "--tee", 2, "-r", 1, "--duplicate-stderr-filters", "err")
    result = cli.run(*words, "--rdzv-id", "../up", "--log-dir", "logs", script).ok()
    [run] = (cli.folder / "logs").glob(".._up_*")
    assert files(run) == {
        f"attempt_{number}/{name}": text.format(number)
        for number in (0, 1)
        for name, text in [
            ("0/stdout.log", "out 0 {}\n"),
            ("0/stderr.log", "err 0 {}"),
            ("filtered_stderr.log", "[default0]:err 0 {}\n"),
        ]
    }
    assert result.stdout == ""
    assert "[default0]:err 0 1" in result.stderr


def test_a_hidden_rank_keeps_its_log_and_its_failure_is_shown(cli):
    script = cli.write(TALKER + "    assert rank == '0', 'unseen trouble'\n")
    result = cli.run("-n", 2, "--local-ranks-filter", 0, "--label", "--log-dir", "logs", script)
    assert result.stdout == "[rank 0] out 0 0\n"
    assert "AssertionError: unseen trouble" in result.stderr
    assert "out 1 0" in (cli.folder / "logs/rank-1.log").read_text()


def test_the_options_of_newer_torchruns(cli):
    words = ("--log-line-prefix-template", "${hostname}:${rank}: ", "--exit-barrier-timeout", 5)
    result = cli.run("-n", 2, "--tee", 1, "--log-dir", "logs", *words, cli.write(TALKER)).ok()
    assert result.lines == [f"{socket.gethostname()}:{rank}: out {rank} 0" for rank in range(2)]


def test_more_files_than_are_kept_open(cli):
    script = ("sh", "-c", "echo a$RANK; echo b$RANK >&2; sleep 0.2; echo c$RANK")
    cli.run("-n", 40, "-r", 3, "--log-dir", "logs", "--no-python", *script).ok()
    [attempt] = cli.folder.glob("logs/*/attempt_0")
    assert files(attempt) == {
        f"{rank}/{name}.log": text
        for rank in range(40)
        for name, text in (("stdout", f"a{rank}\nc{rank}\n"), ("stderr", f"b{rank}\n"))
    }


@pytest.mark.parametrize(
    ("code", "message", "status"),
    [
        ("raise OSError('disk')", "OSError: disk", 1),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL", -9),
        ("import os; open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write('{'); exit(7)", "7", 7),
    ],
)
def test_the_launchers_own_error_file_needs_no_record(cli, code, message, status):
    own = cli.folder / "own.json"
    assert cli.run("-c", code, env={"TORCHELASTIC_ERROR_FILE": str(own)}).returncode
    written = json.loads(own.read_text())["message"]
    assert message in written["message"]
    assert written["errorCode"] == status


def test_a_listed_signal_ends_the_job(cli):
    job = cli.start("-n", 2, "--signals-to-handle", "SIGTERM,SIGUSR1", cli.write(WAITER))
    job.wait_for("ready", 2).signal(signal.SIGUSR1)
    result = job.wait()
    assert result.returncode == 128 + signal.SIGUSR1
    assert result.stdout.count("got SIGUSR1") == 2


def test_an_unlisted_sigterm_still_stops_the_ranks_within_the_shutdown_timeout(cli):
    words = ("--signals-to-handle", "SIGINT", "--shutdown-timeout", 1, "--log-dir", "logs")
    job = cli.start(*words, cli.write(WAITER), "stay").wait_for("ready")
    job.signal(signal.SIGTERM)
    assert "got SIGTERM" in job.wait(timeout=20).stdout
    assert cli.report()["ranks"][0]["signal"] == signal.SIGKILL


def test_run_path_and_another_python(cli):
    (cli.folder / "python-other").symlink_to(sys.executable)
    script = cli.write("import sys; print(__name__, sys.argv, sys.executable.endswith('other'))")
    env = {"PYTHON_EXEC": str(cli.folder / "python-other")}
    assert cli.run(script, "a", env=env).ok().stdout == "__main__ ['script.py', 'a'] True\n"
    assert cli.run("--run-path", "-m", script, env=env).ok().stdout == "__main__ ['script.py'] False\n"


def test_a_virtual_local_rank_is_in_place_before_any_import(cli, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = cli.write("import numpy")
    plan = json.loads(cli.run("--virtual-local-rank", "--dry-run", "--json", script).ok().stdout)
    assert plan["start"] == "cold"
    assert "--virtual-local-rank" in plan["why"]
    code = "import os, rankrun; p = rankrun.current()\n"
    code += "print(p.rank, p.device, os.environ['CUDA_VISIBLE_DEVICES'])"
    result = cli.run("-n", 2, "--virtual-local-rank", "-c", code)
    assert result.ok().lines == ["0 0 0", "1 0 1"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--rdzv-backend mine", "mine is not supported"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-conf store_type=file", "store_type must be tcp"),
        ("--nnodes 2 --rdzv_backend=etcd-v2", "etcd-v2 is not supported"),
        ("--standalone --nnodes 2", "--standalone means one node"),
        ("-n 2 --virtual-local-rank", "needs 2 GPUs"),
        ("--hosts localhost --virtual-local-rank", "--env CUDA_VISIBLE_DEVICES"),
        ("--hosts localhost --numa-binding node", "only this machine's ranks"),
        ("-n 2 --numa-binding node", "--numa-binding"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_starts(cli, line, said):
    words = (*line.split(), "--log-dir", "logs", "--no-python", "true")
    result = cli.run(*words, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert result.returncode == 2
    assert said in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (cli.folder / "logs").exists()


def test_nodes_that_rankrun_starts_get_a_folder_each_and_no_error_file(cli, cluster):
    script = cli.write(TALKER + "    assert not os.environ['TORCHELASTIC_ERROR_FILE']\n")
    words = ("--hosts", "node1,node2", "--tee", 1, "--log-dir", "logs", script)
    result = cli.run(*words, prefix=cluster.command("login", []))
    assert result.ok().lines == ["[default0]:out 0 0", "[default0]:out 1 0"]
    written = sorted(file.read_text() for file in cli.folder.glob("logs/*/attempt_0/0/stdout.log"))
    assert written == ["out 0 0\n", "out 1 0\n"]
