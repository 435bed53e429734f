"""What reaches a rank from the command line: its program, its words, its variables and its port."""

import json
import os
import sys
from importlib import metadata

import pytest
from support.running import RANKRUN, ROOT

WORDS = [
    "--help",
    "",
    "-n",
    "9",
    "--",
    "a b",
    "$HOME",
    "*",
    "'\"\\",
    "two\nlines",
    "é",
    "\udcff",
    "--dry-run",
]
SHOW_WORDS = "import json, sys; print(json.dumps(sys.argv[1:]))"
SHOW_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
STARTS = pytest.mark.parametrize("start", ["--preload=json", "--cold"])


def variables(cli, *words, **options):
    result = cli.run(*words, "-c", SHOW_VARIABLES, **options).ok()
    return sorted(map(json.loads, result.lines), key=lambda found: int(found["RANK"]))


@pytest.mark.parametrize(
    "program",
    [
        ["script.py"],
        ["--preload", "json", "script.py"],
        ["-m", "script"],
        ["-m", "--cold", "script"],
        ["-c", SHOW_WORDS],
        ["--no-python", sys.executable, "script.py"],
        ["--no-python", "--grace", "1", sys.executable, "script.py"],
    ],
    ids=lambda words: " ".join(os.path.basename(word)[:11] for word in words),
)
def test_every_word_after_the_program_reaches_it(cli, program):
    cli.write(SHOW_WORDS)
    result = cli.run("-n", 2, *program, *WORDS).ok()
    assert list(map(json.loads, result.lines)) == [WORDS, WORDS]
    assert result.stderr == ""


def test_only_local_rank_is_replaced(cli):
    result = cli.run("-n", 2, "--no-python", "echo", "d${local_rank}${local_rank}", "${rank}", "$local_rank")
    assert result.ok().lines == ["d00 ${rank} $local_rank", "d11 ${rank} $local_rank"]


def test_very_long_and_very_many_words(cli):
    words = ["x" * 100_000, *map(str, range(5000))]
    assert list(map(json.loads, cli.run("-n", 2, "-c", SHOW_WORDS, *words).ok().lines)) == [words, words]


@pytest.mark.parametrize("name", ["./ps", "a folder/é script.py", "./-dash.py"])
def test_a_script_may_have_any_name(cli, name):
    assert cli.run(cli.write("print('ran')", name)).ok().lines == ["ran"]


def test_python_dash_m_is_the_same_command(cli):
    assert cli.python("-m", "rankrun", "-n", 2, "-c", "print(1)").ok().lines == ["1", "1"]


def test_version(cli):
    assert cli.run("--version").ok().stdout == f"rankrun {metadata.version('rankrun')}\n"


def test_files_in_the_working_folder_cannot_stand_in_for_modules_of_rankruns(cli):
    for name in ("json", "socket", "signal", "select", "queue", "typing", "rankrun"):
        cli.write("raise SystemExit('imported')", f"{name}.py")
    assert cli.run("-n", 2, cli.write("print('ran')", "src/script.py")).ok().lines == ["ran", "ran"]


def test_rankrun_is_quiet_under_pythons_strictest_settings(cli):
    env = {"PYTHONDEVMODE": "1", "PYTHONWARNINGS": "error", "PYTHONWARNDEFAULTENCODING": "1"}
    result = cli.run("-n", 2, "--preload=json", "-c", "import time; time.sleep(0.7)", env=env)
    assert result.ok().stderr == ""


def test_importing_rankrun_loads_no_framework(cli):
    code = "import sys; from rankrun import *; Launcher(2); current(); print(*sys.modules)"
    assert not {"torch", "numpy", "cloudpickle", "asyncio"} & set(cli.python("-c", code).ok().stdout.split())


@pytest.mark.parametrize(
    ("words", "count"),
    [([], 1), (["--nproc-per-node", 3], 3), (["--nproc-per-node", "cpu"], len(os.sched_getaffinity(0)))],
)
def test_the_number_of_ranks(cli, words, count):
    assert cli.run(*words, "--no-python", "printenv", "WORLD_SIZE").ok().lines == [str(count)] * count


def test_a_dry_run_starts_nothing(cli):
    words = ["-n", 2, "--log-dir", "logs", cli.write("open('ran', 'w')")]
    result = cli.run("--dry-run", "--json", *words).ok()
    plan = json.loads(result.stdout)
    assert (plan["via"], [node["ranks"] for node in plan["nodes"]], result.stderr) == ("local", [[0, 1]], "")
    assert plan["start"] in ("warm", "cold") and plan["why"] and plan["nodes"][0]["host"]
    assert plan["start"] in cli.run("--dry-run", *words).ok().stdout.lower()
    assert os.listdir(cli.folder) == ["script.py"]


@STARTS
def test_ranks_get_torchruns_variables(cli, start):
    found = variables(cli, "-n", 2, start, env={"OMP_NUM_THREADS": None})
    for rank, own in enumerate(found):
        expected = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2"),
            **dict.fromkeys(["GROUP_WORLD_SIZE", "OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING"], "1"),
            **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], "0"),
            **{name: found[0][name] for name in ["MASTER_PORT", "TORCHELASTIC_RUN_ID"]},
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        assert {name: own.get(name) for name in expected} == expected
        assert {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"} <= set(own)


def test_threads_are_limited_only_where_torchrun_does(cli):
    assert "OMP_NUM_THREADS" not in variables(cli, env={"OMP_NUM_THREADS": None})[0]
    assert variables(cli, "-n", 2, env={"OMP_NUM_THREADS": "3"})[0]["OMP_NUM_THREADS"] == "3"


@STARTS
def test_variables_arrive_unchanged(cli, start):
    odd = "a=b \n$(x) é \udcff"
    words = ["--env", f"GIVEN={odd}", "--env", "EMPTY=", "--env=BOTH=flag"]
    [found] = variables(cli, start, *words, env={"INHERITED": odd, "BOTH": "shell"})
    assert [found[name] for name in ("GIVEN", "INHERITED", "EMPTY", "BOTH")] == [odd, odd, "", "flag"]


@STARTS
def test_a_clean_environment(cli, start):
    [found] = variables(cli, start, "--clean-env", "--env", "GIVEN=1", env={"INHERITED": "1"})
    assert "INHERITED" not in found and {"GIVEN", "PATH", "RANK"} <= set(found)


def test_an_outer_jobs_variables_are_overwritten(cli):
    outer = {"RANK": "7", "WORLD_SIZE": "8", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    [found] = variables(cli, env=outer)
    assert all(found[name] != value for name, value in outer.items())


@STARTS
def test_a_rank_inherits_the_callers_limits_and_umask_and_no_blocked_signal(cli, start):
    code = """
        import os, resource, signal
        print(oct(os.umask(0)), resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.nice(0))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGTERM), os.getcwd())
    """
    shell = ["sh", "-c", 'umask 027; ulimit -Sn 200; exec nice -n 1 "$@"', "sh"]
    script = cli.write(code)
    assert cli.run(start, script, prefix=shell).ok().stdout == cli.python(script, prefix=shell).ok().stdout


def test_a_command_gets_no_descriptor_and_no_ignored_signal_of_rankruns(cli):
    show = ["sh", "-c", "ls /proc/self/fd; exec grep SigIgn /proc/self/status"]
    assert cli.run("--no-python", *show).ok().stdout == cli.run(*show, command=[]).ok().stdout


SERVE = """
    import os, socket, sys, time
    port = int(os.environ["MASTER_PORT"])
    with socket.create_server(("", port)):
        open(f"port-{port}", "x").close()
        while sum(name.startswith("port-") for name in os.listdir()) < int(sys.argv[1]):
            time.sleep(0.01)
"""


def test_jobs_started_together_each_serve_a_port_of_their_own(cli):
    script = cli.write(SERVE)
    for job in [cli.start(script, 8) for _ in range(8)]:
        job.wait().ok()


def test_the_port_is_reserved_before_rank_0_binds_it(cli):
    code = "import os, socket; socket.socket().bind(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
    assert "Address already in use" in cli.run("-c", code).stderr


def test_a_job_may_start_another(cli):
    inner = 'echo "$0" $RANK/$WORLD_SIZE $MASTER_PORT'
    result = cli.run(
        "-n", 2, "--no-python", *RANKRUN, "-n", 3, "--no-python", "sh", "-c", inner, "${local_rank}"
    )
    rows = [line.split() for line in result.ok().lines]
    assert [row[:2] for row in rows] == [[outer, f"{rank}/3"] for outer in "01" for rank in range(3)]
    assert len({row[2] for row in rows}) == 2


@pytest.mark.torch
def test_the_example_trains_on_the_warm_path(cli):
    words = ["-n", 4, ROOT / "examples/train_ddp.py", "--steps", 40]
    assert json.loads(cli.run("--dry-run", "--json", *words).ok().stdout)["start"] == "warm"
    result = cli.run(*words).ok()
    *steps, last = result.stdout.splitlines()
    assert (last, result.stderr) == ("trained on 4 ranks", "")
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1]) / 2


def test_a_command_is_the_first_on_the_ranks_path_that_can_be_run(cli):
    (cli.folder / "folder/tool").mkdir(parents=True)
    for name, mode in (("plain", 0o644), ("first", 0o755), ("second", 0o755)):
        (cli.folder / cli.write(f"#!/bin/sh\necho {name}", f"{name}/tool")).chmod(mode)
    path = "PATH=missing:folder:plain:first:second"
    assert cli.run("--env", path, "--no-python", "tool").ok().stdout == "first\n"
