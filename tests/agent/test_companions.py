"""A rank's stack comes with those of the threads and children that it waits for."""

import pytest
from support.waiting import until

PROGRAM = """
    import concurrent.futures, multiprocessing as mp, os, subprocess, sys, threading
    def stuck():
        os.write(1, b"up\\n"); open("gate").read()
    def join(one):
        one.start(); one.join()
    child = [sys.executable, "script.py", "child"]
    if sys.argv[1:] == ["child"]:
        stuck()
    elif __name__ == "__main__":
        {}
"""


def look_at(cli, code, *options):
    """Gives what `rankrun stacks` shows while `stuck` is, and checks that the job came to no harm."""
    cli.run("gate", command=["mkfifo"]).ok()
    job = cli.start(*options, cli.write(PROGRAM.format(code))).wait_for("up")
    shown = until(lambda: cli.run("stacks").stdout)
    (cli.folder / "gate").write_text("")
    assert job.wait() == (0, "up\n", "")
    return shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, awaited, subject",
    [
        ("join(threading.Thread(target=stuck, name='saver'))", "thread 'saver'", "thread 'saver' is"),
        ("join(mp.get_context('fork').Process(target=stuck, name='a'))", "child process 'a'", "'a' (pid"),
        ("join(mp.get_context('spawn').Process(target=stuck, name='a'))", "child process 'a'", "'a' (pid"),
        ("join(mp.get_context('forkserver').Process(target=stuck))", "child process 'Fork", "-1' (pid"),
        ("subprocess.run(child)", "child process 'python", "child process 'python"),
        ("subprocess.run(' '.join(child) + '; true', shell=True)", "child process 'sh'", "process 'python"),
        ("os.system(' '.join(child))", "", "child process 'python"),
        ("concurrent.futures.ThreadPoolExecutor().submit(stuck).result()", "", "'ThreadPoolExecutor-0_0' is"),
        ("with mp.get_context('fork').Pool(3) as pool: pool.apply(stuck)", "", "'ForkPoolWorker-"),
        ("with mp.get_context('forkserver').Pool(1) as pool: pool.apply(stuck)", "", "'ForkServerPool"),
    ],
    ids=[
        "thread",
        "fork",
        "spawn",
        "forkserver",
        "subprocess",
        "shell",
        "system",
        "future",
        "pool",
        "served",
    ],
)
def test_whoever_the_main_thread_waits_for_is_shown_with_its_line(cli, code, awaited, subject):
    heading, *lines = look_at(cli, code).splitlines()
    assert heading.startswith(f"Rank 0 is waiting for {awaited}" if awaited else "Rank 0 is at script.py:10")
    [line] = [line for line in lines if line.endswith("at script.py:3 in stuck")]
    assert subject in line
    assert not any(word in line for line in lines for word in ("_bootstrap", "rankrun/_", "at <string>"))


def test_a_rank_that_waits_for_nobody_is_shown_alone(cli):
    code = "threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start(); stuck()"
    shown = look_at(cli, code)
    assert shown.startswith("Rank 0 is at script.py:3 in stuck") and "Its" not in shown


@pytest.mark.torch
@pytest.mark.slow
def test_a_time_out_shows_a_data_loaders_stuck_worker_and_not_its_idle_ones(cli):
    script = """
        import os, time, torch, torch.distributed as dist
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index):
                time.sleep(600 * ((os.environ["RANK"], index) == ("1", 4)))
                return torch.ones(8)
        dist.init_process_group("gloo")
        for batch in torch.utils.data.DataLoader(Samples(), num_workers=3, multiprocessing_context="fork"):
            dist.all_reduce(batch)
    """
    result = cli.run("-n", 2, "--hang-timeout", 3, "--log-dir=logs", cli.write(script))
    cause = cli.report()["causes"][0]
    assert cause["ranks"] == [1], result
    assert "waiting for a DataLoader worker at script.py:8" in cause["message"]
    assert cause["traceback"].count("DataLoader worker") == 1
    assert "is at script.py:5 in __getitem__" in cause["traceback"]
