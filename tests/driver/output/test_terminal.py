"""What a person sees and types, on a real pseudo-terminal."""

import subprocess

import pytest
from support.terminal import Terminal

AWAIT = """
    import os, sys, time
    rank = int(os.environ["RANK"])
    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("words", "rows"), [([], ["[rank 0] hello", "[rank 1] hello"]), (["--no-label"], ["hello", "hello"])]
)
def test_lines_are_labelled_unless_told_otherwise(cli, words, rows):
    with Terminal(cli, "-n", 2, *words, "--no-python", "echo", "hello") as terminal:
        assert terminal.wait() == 0
        assert sorted(terminal.rows) == ["", *rows]


@pytest.mark.parametrize("start", ["--preload=json", "--cold"])
def test_a_rank_sees_a_terminal_just_where_there_is_one(cli, start):
    code = "import os, sys; print(sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)"
    with Terminal(cli, start, "--no-label", "-c", code, stderr=subprocess.DEVNULL) as terminal:
        assert terminal.wait() == 0
        assert terminal.rows == ["True False 100", ""]


def test_a_labelled_bar_as_wide_as_the_ranks_terminal_fits_the_real_one(cli):
    """One that wraps takes a new row with every update."""
    code = "import os; print('\\r' + '#' * os.get_terminal_size().columns)"
    with Terminal(cli, "-n", 11, "-c", code, columns=60) as terminal:
        assert terminal.wait() == 0
        assert max(map(len, terminal.rows)) <= 60


def test_a_progress_bar_keeps_one_row_below_other_ranks_lines(cli):
    script = """
    if rank == 0:
        for step in ("10%", "50%", "99%"):
            sys.stderr.write(f"\\rtraining {step}")
            wait_for(step)
        sys.stderr.write("\\n")
    else:
        wait_for("speak")
        print("hi")
    """
    with Terminal(cli, "-n", 2, cli.write(AWAIT + script)) as terminal:
        terminal.wait_for("[rank 0] training 10%")
        (cli.folder / "speak").touch()
        terminal.wait_for("[rank 1] hi\n[rank 0] training 10%")
        for step in ("10%", "50%", "99%"):
            terminal.wait_for(f"[rank 0] training {step}")
            (cli.folder / step).touch()
        assert terminal.wait() == 0
        assert terminal.rows == ["[rank 1] hi", "[rank 0] training 99%", ""]


def test_bars_on_every_rank_do_not_flood_the_screen(cli):
    script = """
    for step in range(101):
        sys.stderr.write(f"\\rbar {rank}: {step:3}%")
        time.sleep(0.005)
    sys.stderr.write("\\n")
    """
    with Terminal(cli, "-n", 4, cli.write(AWAIT + script)) as terminal:
        assert terminal.wait() == 0
        rows = terminal.rows[:-1]
    assert {f"[rank {rank}] bar {rank}: 100%" for rank in range(4)} <= set(rows)
    assert len(rows) < 20 and all(len(row) == len(rows[0]) and row[6] == row[13] for row in rows)


@pytest.mark.parametrize("start", ["--preload=json", "--cold"])
def test_rank_0_can_ask_a_question(cli, start):
    script = "    if rank == 0: print('hello', input('name? '))"
    with Terminal(cli, "-n", 2, start, cli.write(AWAIT + script)) as terminal:
        terminal.wait_for("[rank 0] name?")
        terminal.type("Ada\n")
        assert terminal.wait() == 0
        assert list(filter(None, terminal.rows)) == ["[rank 0] name? Ada", "[rank 0] hello Ada"]


def test_a_typed_ctrl_c_reaches_each_rank_once(cli):
    script = """
    try:
        print("ready")
        wait_for("never")
    except KeyboardInterrupt:
        time.sleep(0.3)
        print("saved")
    """
    with Terminal(cli, "-n", 2, cli.write(AWAIT + script)) as terminal:
        terminal.wait_for("ready", 2)
        terminal.type("\x03")
        assert terminal.wait() == 130
        terminal.wait_for("saved", 2)


def test_closing_the_terminal_ends_the_job(cli):
    with Terminal(cli, "-n", 2, "--no-python", "sh", "-c", "while echo on; do sleep 0.05; done") as terminal:
        terminal.wait_for("on", 2)
    assert terminal.job.wait().returncode == 129
