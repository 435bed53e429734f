"""What keeps a finished job alive is named once, and waited for."""

import sys

import pytest

pytestmark = pytest.mark.slow

HASTE = "from rankrun._observers.inspect import lingering; lingering.QUIET_TIME = 1.5\n"
HASTY = [sys.executable, "-c", f"{HASTE}from rankrun._cli.main import main; main()"]
WORK = """
import multiprocessing, os, threading, time
def upload():
    while not os.path.exists("go"): time.sleep(0.2)
    print("uploaded", flush=True)
def work(kind):
    kinds = {"thread": threading.Thread, "child process": multiprocessing.get_context("fork").Process}
    if os.environ["RANK"] == "1":
        kinds[kind](target=upload, name="uploader").start()
    return kind
"""


def finish(cli, job):
    job.wait_for("keeps waiting")
    cli.write("", "go")
    result = job.wait().ok()
    assert result.stderr.count("rankrun:") == 1 and "uploaded" in result.stdout, result
    return result


@pytest.mark.parametrize("kind", ["thread", "child process"])
def test_a_script_is_said_to_be_done_and_what_lingers_is_waited_for(cli, kind):
    note = finish(cli, cli.start("-n", 2, cli.write(f"{WORK}work({kind!r})"), command=HASTY)).stderr
    assert "the program has run to its end on every rank" in note
    assert f"Rank 1 is at the end of the main thread, kept alive by {kind} 'uploader'" in note
    assert "is at script.py:3 in upload" in note and "Rank 0" not in note


@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.get_context('fork').Process"])
def test_one_that_runs_none_of_the_programs_code_has_the_line_that_started_it(cli, kind):
    script = cli.write(
        f"import multiprocessing, threading, time\n{kind}(None, time.sleep, args=[600]).start()"
    )
    job = cli.start(script, command=HASTY).wait_for("keeps waiting")
    assert ", started at script.py:2 in <module>, is in " in job.stderr
    job.signal(15)
    assert job.wait().returncode == 143


def test_a_functions_results_come_when_nothing_can_be_lost(cli):
    call = "import rankrun; print(rankrun.Launcher(2, backend=None).run(work, 'thread'))"
    result = finish(cli, cli.start(cli.write(f"{WORK}{HASTE}{call}"), command=[sys.executable]))
    assert "the function has returned on every rank" in result.stderr
    assert result.stdout.endswith("uploaded\n['thread', 'thread']\n")


@pytest.mark.parametrize(
    "step",
    [
        "sum(range(100_000))",
        "print('step'); time.sleep(0.3)",
        pytest.param("dist.barrier(); time.sleep(0.3)", marks=pytest.mark.torch),
    ],
)
def test_a_program_that_works_in_threads_gets_no_note(cli, step):
    script = f"""
        import threading, time
        if {"dist" in step}:
            import torch.distributed as dist; dist.init_process_group("gloo")
        def work():
            end = time.monotonic() + 4.5
            for _ in range(15) if {"sleep" in step} else iter(lambda: time.monotonic() < end, False):
                {step}
        threading.Thread(target=work).start()
    """
    result = cli.run("-n", 2, cli.write(script), command=HASTY).ok()
    assert "rankrun:" not in result.stderr


def test_there_is_no_note_while_another_rank_works(cli):
    script = f"{WORK}work('thread')\nif os.environ['RANK'] == '0': time.sleep(4.5); open('go', 'w').close()"
    assert cli.run("-n", 2, cli.write(script), command=HASTY).ok().stderr == ""
