"""`rankrun logs --merge`, and the file of times behind it."""

import io
import re
from itertools import pairwise

from rankrun._driver.output import folder as folders
from rankrun._driver.output import log_file
from rankrun._records import merging, times
from rankrun._records.ledger import Author, Ledger
from rankrun._records.times import TimeMark

ID = "20200101-000000-000000"
# The ranks take turns. Each speaks once its rankrun has written the other's line down.
TURNS = """
    import os, time
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def wait(text, path):
        while not (os.path.exists(path) and text in open(path).read()): time.sleep(0.005)

    for turn in range(1 - rank, 4, 2):
        if turn: wait(f"said {attempt} {turn - 1}", f"logs/rank-{1 - rank}.log")
        print("said", attempt, turn, flush=True)
    if rank == 0:
        wait("", f"go-{attempt}")
        print("unfinished", end="", flush=True)
        os._exit(3)
    time.sleep(600)
"""


def unstamped(text):
    assert all(
        re.match(r"(\d\d:\d\d:\d\d\.\d{3}| {12}) \[rank |\[rankrun", line) for line in text.splitlines()
    )
    return [line[13:] if line[0] != "[" else line for line in text.splitlines()]


def test_lines_come_in_their_order_through_a_restart_and_end_with_the_failure(cli, state):
    job = cli.start("-n", 2, "--max-restarts=1", "--log-dir=logs", cli.write(TURNS)).wait_for("said 0 3")
    follower = cli.start("logs", "-f", "--merge")
    for attempt in (0, 1):
        follower.wait_for(f"said {attempt} 3")
        cli.write("", f"go-{attempt}")
    job.wait()
    attempts = [
        [*(f"[rank {1 - turn % 2}] said {attempt} {turn}" for turn in range(4)), "[rank 0] unfinished"]
        for attempt in (0, 1)
    ]
    expected, report = [*attempts[0], "[rankrun: restart 1]", *attempts[1]], cli.report()
    assert (cli.folder / "logs/rank-0.log").read_text() == "said 1 1\nsaid 1 3\nunfinished"
    assert cli.run("logs").ok().stderr == f"{report['text']}\n"
    cli.run("--log-dir=logs", "--no-python", "true").ok()  # which moves the times with the logs
    assert not list(cli.folder.glob("logs/*.times"))
    for result in (follower.wait().ok(), cli.run("logs", "--merge", report["job"]["id"]).ok()):
        assert (unstamped(result.stdout), result.stderr) == (expected, f"{report['text']}\n")
    alone = cli.run("logs", "--merge", "--rank=1", report["job"]["id"]).ok().stdout
    assert unstamped(alone) == [line for line in expected if "rank 0" not in line]
    assert cli.run("logs", "--merge").ok()[1:] == ("", "")


def test_cut_logs_and_thinned_times_lose_no_line_and_keep_the_end_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "_EACH_LOG", (1 << 14, 1 << 14))
    folder = folders.LogFolder(Ledger(str(tmp_path), ID, "leading"), Author.here(), private=True, say=print)
    folder.begin([0, 1])
    sizes, steps, followed = [0, 0], iter(range(4000)), io.BytesIO()

    def write_some():
        for step in steps:
            rank, line = step % 2, b"line %d\n" % step
            sizes[rank] += len(line)
            folder.write(rank, line, whole=False)
            folder.add_times(TimeMark(0, rank, sizes[rank], 10**12 + 100 * step).line)
            if step % 20 == 19:
                return True
        folder.settle()
        return False

    monkeypatch.setattr(merging, "_POLL", 0)
    merging.show(str(tmp_path), ID, None, followed, write_some)
    numbers = list(map(int, re.findall(rb"line (\d+)\n", followed.getvalue())))
    assert numbers == list(range(4000))
    [file] = tmp_path.glob("*.times")
    assert file.stat().st_size <= 1 << 13

    merging.show(str(tmp_path), ID, None, stored := io.BytesIO(), lambda: False)
    lines = unstamped(stored.getvalue().decode())
    assert lines[-50:] == [f"[rank {step % 2}] line {step}" for step in range(3950, 4000)]
    for rank in (0, 1):
        own = [line.removeprefix(f"[rank {rank}] ") for line in lines if line.startswith(f"[rank {rank}]")]
        assert own == (tmp_path / f"rank-{rank}.log").read_text().splitlines()
        assert sum("left out" in line for line in own) == 1


def test_thinning_spreads_the_old_marks_over_the_whole_job():
    marks = [TimeMark(0, step % 4, step, 1000 * step) for step in range(10_000)]
    kept = times.thinned(marks, 400)
    assert (
        len(kept) <= 400 and kept[-200:] == marks[-200:] and kept == sorted(kept, key=lambda mark: mark.end)
    )
    ends = [0, *(mark.end for mark in kept if mark.rank == 0)]
    assert max(after - before for before, after in pairwise(ends)) <= 400
    assert len(times.thinned([TimeMark(0, rank, 1, 5) for rank in range(1000)], 400)) == 400
