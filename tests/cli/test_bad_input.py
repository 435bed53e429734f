"""Bad input gets one clear message, once, with the cure and no traceback of rankrun's."""

import os
import sys

import pytest


def refused(result, code, *parts):
    assert result.returncode == code, result
    assert result.stdout == "" and result.stderr.count("rankrun:") == 1, result
    assert "Traceback" not in result.stderr and "/rankrun/_" not in result.stderr, result
    assert len(result.stderr.splitlines()) <= 8, result
    assert all(part in result.stderr for part in parts), result


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ([], ["program"]),
        (["-n", "4"], ["program"]),
        (["-n"], ["-n"]),
        (["-n", "4", "missing.py"], ["missing.py"]),
        (["-n", "4", "."], ["."]),
        (["-n", "4", "broken.py"], ["broken.py", "line 2"]),
        (["-n", "4", "-c", "def ("], ["line 1"]),
        (["-n", "0", "good.py"], ["-n", "from 1"]),
        (["-n", "-1", "good.py"], ["-n", "from 1"]),
        (["-n", "two", "good.py"], ["-n", "two"]),
        (["-n", "9" * 30, "good.py"], ["-n", "from 1"]),
        (["--nproc-per-node", "many", "good.py"], ["many", "gpu"]),
        (["--timeout", "0", "good.py"], ["--timeout", "seconds"]),
        (["--timeout", "nan", "good.py"], ["--timeout", "seconds"]),
        (["--timeout", "5m", "good.py"], ["--timeout", "5m"]),
        (["--grace", "-1", "good.py"], ["--grace", "seconds"]),
        (["--env", "=value", "good.py"], ["NAME=VALUE"]),
        (["--cold", "--preload", "json", "good.py"], ["--cold", "--preload"]),
        (["--preload", "a/b", "good.py"], ["--preload", "a/b"]),
        (["-m", "--no-python", "good"], ["-m", "--no-python"]),
        (["--timeuot", "5", "good.py"], ["--timeuot"]),
        (["--log-dir", "good.py", "good.py"], ["good.py", "--log-dir"]),
        (["--log-dir", "/proc/logs", "good.py"], ["/proc/logs", "--log-dir"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_a_usage_error(cli, words, parts):
    cli.write("print('ran')", "good.py")
    cli.write("print('ran')\ndef (", "broken.py")
    refused(cli.run(*words), 2, *parts)


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        (["--no-python", "no-such-command"], ["no-such-command", "PATH"]),
        (["--no-python", "./good.py"], ["good.py", "chmod"]),
        (["-m", "no_such_module"], ["no_such_module"]),
        (["--python", "/no/python", "good.py"], ["/no/python", "--python"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_a_program_that_cannot_start(cli, words, parts):
    cli.write("print('ran')", "good.py")
    result = cli.run("-n", 4, *words)
    assert result.returncode in (1, 2, 125)
    refused(result, result.returncode, *parts)


def test_a_syntax_error_in_an_imported_module_is_shown_once(cli):
    cli.write("def (", "broken.py")
    result = cli.run("-n", 4, cli.write("import broken"))
    assert result.returncode == 1 and result.stderr.count('broken.py", line 1') == 1, result
    assert "ranks 0-3" in result.stderr


def test_a_preload_that_does_not_exist_is_pointed_out(cli):
    assert "no_such_module" in cli.run("-n", 2, "--preload=no_such_module", "-c", "").stderr


@pytest.mark.parametrize("value", ["inf", "1e30"])
def test_an_endless_time_is_no_limit(cli, value):
    assert cli.run(f"--timeout={value}", f"--grace={value}", "-c", "exit(3)").returncode == 3


def test_more_ranks_than_the_descriptor_limit_allows(cli):
    prefix = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh"]
    result = cli.run("-n", 100, "--log-dir=logs", "-c", "print('ran')", prefix=prefix)
    refused(result, 125, "100 ranks", "ulimit -n")
    assert list(cli.folder.glob("logs/*.log")) == []  # a slip of the finger could make a million


def test_a_script_that_is_a_pipe(cli):
    refused(cli.run("-n", 2, "/dev/stdin", input="print('ran')"), 2, "pipe", "-c")


# Root is exempt from the process limit. The one capability lets that user read the interpreter.
UNPRIVILEGED = [
    *("setpriv", f"--reuid={2_000_000 + os.getpid()}", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
]


@pytest.mark.root
@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user that has no other processes")
@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (20, ["-n", 50, "--no-python", "sleep", 600]),
        (20, ["-n", 19, "--no-python", "sleep", 600]),
        (20, ["-n", 12, "--cold", "wait.py"]),
        (20, ["-n", 12, "--preload=json", "wait.py"]),
        (20, ["-n", 19, "--preload=json", "wait.py"]),
        *((limit, ["wait.py"]) for limit in range(1, 8)),
    ],
    ids=str,
)
def test_more_ranks_than_the_process_limit_allows(cli, limit, words):
    cli.write("import time; time.sleep(600)", "wait.py")
    prefix = [*UNPRIVILEGED, "prlimit", f"--nproc={limit}"]
    env = {"XDG_STATE_HOME": str(cli.folder), "PYTHONDONTWRITEBYTECODE": "1"}
    refused(cli.run(*words, prefix=prefix, env=env, timeout=30), 125, "ulimit -u")


def test_a_working_folder_that_is_gone(cli):
    prefix = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh"]
    refused(cli.run("--no-python", sys.executable, "-c", "", prefix=prefix), 2, "working folder")
