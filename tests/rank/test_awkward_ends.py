"""Ranks that fail, or are stopped, at a moment that makes the report hard to get right."""

import os
import signal
import sys

import pytest

GLOO = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer"


def causes(cli):
    return [(cause["ranks"], cause["message"].partition(":")[0]) for cause in cli.report()["causes"]]


@pytest.mark.parametrize(
    ("limit", "hog", "error"),
    [
        ("NOFILE, (64, 64)", "open(os.devnull)", "OSError"),
        ("AS, (1 << 29, 1 << 29)", "bytes(1 << 16)", "MemoryError"),
    ],
)
def test_a_rank_that_has_run_out_of_something_still_reports(cli, limit, hog, error):
    script = cli.write(f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_{limit})
        held = []
        while True:
            held.append({hog})
    """)
    result = cli.run("--log-dir=logs", script)
    assert causes(cli) == [([0], error)], result
    assert 'File "script.py", line 5' in result.stderr and "_rank" not in result.stderr.partition("Logs")[0]


@pytest.mark.parametrize("module", ["traceback", "weakref"])
def test_a_programs_file_may_hide_a_module_that_the_report_needs(cli, module):
    cli.write("", f"{module}.py")
    cli.run(cli.write("raise SystemExit(0)")).ok()
    result = cli.run("--log-dir=logs", cli.write("raise KeyError(1)"))
    assert causes(cli) == [([0], "KeyError")], result


@pytest.mark.parametrize("raising", ["raise Exception", "sys.exit"])
def test_an_error_that_quotes_gloo_is_a_consequence(cli, raising):
    script = cli.write(f"""
        import os, sys, time
        if os.environ["RANK"] == "0":
            {raising}("the step failed: {GLOO}")
        time.sleep(1)
        raise KeyError(1)
    """)
    result = cli.run("-n", 2, "--log-dir=logs", script)
    assert causes(cli) == [([1], "KeyError")], result


@pytest.mark.parametrize(
    "ending",
    ["try: step()\nfinally: barrier()", "atexit.register(barrier); step()"],
    ids=["finally", "atexit"],
)
def test_a_commands_own_exception_is_found_above_its_clean_ups(cli, ending):
    script = cli.write(
        f"import atexit, os\ndef barrier(): raise RuntimeError({GLOO!r})\n"
        f"def step(): barrier() if os.environ['RANK'] == '0' else 1 / 0\n{ending}"
    )
    result = cli.run("-n", 2, "--log-dir=logs", "--no-python", sys.executable, "-I", script)
    [cause] = cli.report()["causes"]
    assert cause["ranks"] == [1] and cause["traceback"].endswith("ZeroDivisionError: division by zero\n"), (
        result
    )


def test_a_save_that_the_grace_cut_short_is_pointed_out(cli):
    script = cli.write("""
        import os, signal, time
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
        print("ready")
        time.sleep(600)
    """)
    job = cli.start("-n", 2, "--grace", 1, script).wait_for("ready", 2)
    job.signal(signal.SIGTERM)
    assert "Rank 0 was stopped. Rank 1 was still running when the grace ended" in job.wait().stderr


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "before",
    [
        "os.environ['MASTER_ADDR'] = 'localhost'",
        "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()",
    ],
    ids=["at localhost", "the second time"],
)
def test_a_rank_that_never_comes_to_a_meeting_is_named(cli, before):
    script = cli.write(f"""
        import os, torch.distributed as dist
        {before}
        if os.environ["RANK"] == "0":
            dist.init_process_group("gloo")
    """)
    result = cli.run("-n", 2, "--log-dir=logs", script)
    assert [(cause["ranks"], cause["kind"]) for cause in cli.report()["causes"]] == [([1], "left_early")], (
        result
    )


@pytest.mark.slow
@pytest.mark.torch
def test_a_group_can_be_made_again_while_a_rank_lags(cli):
    script = cli.write("""
        import datetime, os, time, torch, torch.distributed as dist
        for turn in range(4):
            time.sleep(0.3 * (turn % 2 == int(os.environ["RANK"])))
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
            total = torch.ones(1)
            dist.all_reduce(total)
            dist.barrier()
            dist.destroy_process_group()
            print(total.item())
    """)
    assert cli.run("-n", 2, script).ok().lines == ["2.0"] * 8


def test_no_program_can_end_before_the_ranks_own_thread_has_begun(cli):
    """Python frees the state of such a thread at exit, and the thread then crashes a healthy rank."""
    script = cli.write("""
        import os
        for task in reversed(os.listdir("/proc/self/task")):
            print(open(f"/proc/self/task/{task}/comm").read())
    """)

    def keep_new_threads_waiting():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    result = cli.run("-n", 8, "--preload", "json", script, preexec_fn=keep_new_threads_waiting).ok()
    assert result.stdout.count("rankrun-link") == 8, result


def test_a_ranks_own_thread_imports_nothing_while_it_watches(cli):
    """Python's exit could halt it with the import lock held, and a finalizer would then wait for ever."""
    script = cli.write("""
        import sys, threading

        def audit(event, arguments):
            if threading.get_ident() != threading.main_thread().ident:
                if event == "import":
                    print(arguments[0])
                elif event == "sys._current_frames":
                    watched.release()

        watched = threading.Semaphore(0)
        sys.addaudithook(audit)
        assert watched.acquire(timeout=30)
    """)
    assert cli.run(script).ok().stdout == ""


def test_a_program_that_has_closed_every_descriptor_keeps_its_traceback(cli):
    result = cli.run(cli.write("import os\nos.closerange(3, 1000)\nraise KeyError('mine')"))
    assert result.returncode == 1 and "KeyError: 'mine'" in result.stderr.partition("Root cause")[2], result
