"""A Python behind a wrapper gets the report that it would without, and the wrapper's status decides."""

import sys

import pytest

pytestmark = pytest.mark.slow

# With `job`, a stand-in for the module of torch's by which a Python becomes its rank's. It loads in no time.
RENDEZVOUS = "def rendezvous(url, rank=-1, world_size=-1): pass"
JOINS = """
    import ctypes, os, sys, threading, time
    from torch.distributed.rendezvous import rendezvous
    rendezvous("env://")
    exec(sys.argv[1])
"""
TRAIN = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(6):
        if (dist.get_rank(), step) == (1, 3):
            exec(sys.argv[1])
        dist.all_reduce(torch.ones(8))
"""
RAISES = """py job.py "raise ValueError('bad batch')" """
HELPER = "py -c 'import absent'"


def words_for(cli, script, *options):
    wrapper = cli.write(f'py() {{ {sys.executable} "$@"; }}\n{script}\nexit $?\n', "wrap.sh")
    return [*options, "--log-dir=logs", "--no-python", "sh", wrapper]


@pytest.fixture
def job(cli):
    cli.write(JOINS, "job.py")
    cli.write(RENDEZVOUS, "torch/distributed/rendezvous.py")
    cli.write("", "torch/distributed/__init__.py")
    cli.write("import torch._C", "torch/__init__.py")
    cli.write("__file__ = 'libstdc++.so.6'", "torch/_C.py")


@pytest.mark.parametrize(
    "script, status, message",
    [
        (RAISES, 1, "ValueError: bad batch"),
        (f"{HELPER}; {RAISES} > out 2>&1; code=$?; {HELPER}; exit $code", 1, "ValueError: bad batch"),
        (f"{RAISES} || py job.py '1 / 0'", 1, "ZeroDivisionError: division by zero"),
        (f"{RAISES} || py job.py 'sys.exit(1)'", 1, "exited with code 1"),
        (f"{RAISES} || exit 7", 7, "exited with code 7"),
        (f"{RAISES} || py job.py pass", 0, None),
        (f"{RAISES} || true", 0, None),
        (HELPER, 1, "ModuleNotFoundError: No module named 'absent'"),
        (f"{HELPER} 2> /dev/null; false", 1, "exited with code 1"),
        (
            """py -c "import subprocess, sys; subprocess.check_call([sys.executable, 'job.py', '[][0]'])" """,
            1,
            "IndexError: list index out of range",
        ),
        ("py job.py 'ctypes.string_at(0)'", 139, "was killed by SIGSEGV"),
        ("py job.py pass; exit 139", 139, "exited with code 139"),
    ],
    ids=[
        "raises", "among helpers", "the last try", "a try that exits", "another status", "a good retry",
        "ignored", "before any group", "a helper's is ignored", "in a Python wrapper", "crash", "no crash",
    ],
)  # fmt: skip
def test_the_cause_is_the_pythons_only_if_the_wrapper_ends_of_it(cli, job, script, status, message):
    result = cli.run(*words_for(cli, script))
    causes = cli.report()["causes"]
    assert (result.returncode, [one["message"] for one in causes]) == (status, [message] * bool(status)), (
        result
    )
    if "SIGSEGV" in str(message):
        assert 'job.py", line 4' in causes[0]["traceback"]


def test_a_python_that_joins_no_group_still_has_its_line(cli):
    script = cli.write("import time\ntime.sleep(600)")
    result = cli.run(*words_for(cli, f"py {script}", "--hang-timeout", 1))
    assert result.returncode == 124 and "was at script.py:2 in <module>" in result.stderr, result


def test_each_python_in_turn_answers_though_the_last_died_with_a_question_open(cli, job):
    dies = "ctypes.PyDLL(None).sleep(1); os._exit(1)"
    works = "[time.sleep(0.1) for _ in range(45)]; print('done'); time.sleep(600)"
    result = cli.run(*words_for(cli, f'py job.py "{dies}"; py job.py "{works}"', "--hang-timeout", 3))
    assert (result.returncode, result.stdout) == (124, "done\n"), result


def test_a_failed_python_that_a_thread_keeps_alive_is_named(cli, job):
    code = "threading.Thread(target=time.sleep, args=(600,)).start(); [][0]"
    started = cli.start(*words_for(cli, f"py job.py '{code}'")).wait_for("but does not end")
    assert "the Python of rank 0 has raised IndexError" in started.stderr
    started.signal(15)
    assert started.wait().returncode == 143


@pytest.mark.torch
def test_an_exception_in_a_real_group_is_the_only_cause(cli):
    result = cli.run(*words_for(cli, f"py {cli.write(TRAIN)} '[][0]'", "-n", 2))
    [cause] = cli.report()["causes"]
    assert (result.returncode, cause["ranks"], cause["kind"]) == (1, [1], "exception"), result
    assert 'script.py", line 5' in cause["traceback"]


@pytest.mark.torch
@pytest.mark.proof
def test_a_deadlock_is_proven_with_its_lines(cli):
    result = cli.run(*words_for(cli, f"py -c pass; py {cli.write(TRAIN)} 'dist.barrier()'", "-n", 2))
    assert result.returncode == 124 and cli.report()["status"] == "deadlock", result
    assert "barrier" in result.stderr and "script.py:6" in result.stderr


def test_where_rankrun_cannot_get_in_the_report_says_how(cli):
    cli.write("import time\ndef barrier(): time.sleep(600)", "site-packages/torch/distributed/__init__.py")
    cli.write("", "site-packages/torch/__init__.py")
    script = cli.write("import torch.distributed as dist\ndist.barrier()")
    result = cli.run(*words_for(cli, f"export PYTHONPATH=site-packages; py {script}", "--hang-timeout", 1))
    assert "script.py:2" in result.stderr and "keep the $PYTHONPATH" in result.stderr, result
