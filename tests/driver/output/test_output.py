"""The ranks' output and input, through files and pipes."""

import os
import signal
import subprocess

import psutil
import pytest
from support.waiting import until

STARTS = pytest.mark.parametrize("start", ["--preload=json", "--cold"])


def test_each_stream_stays_itself_and_a_good_run_adds_nothing(cli):
    result = cli.run("-n", 2, "--no-python", "sh", "-c", "echo out; echo err >&2").ok()
    assert (result.stdout, result.stderr) == ("out\n" * 2, "err\n" * 2)


def test_labels(cli):
    words = ["-n", 2, "--no-python", "sh", "-c", "printf 'a\\n\\nb'; echo c >&2"]
    result = cli.run("--label", *words).ok()
    assert result.lines == [f"[rank {rank}] {text}" for rank in range(2) for text in ("", "a", "b")]
    assert sorted(result.stderr.splitlines()) == ["[rank 0] c", "[rank 1] c"]


@pytest.mark.parametrize("merged", [False, True])
def test_lines_written_in_pieces_are_whole_and_in_order(cli, merged):
    script = cli.write("""
        import os
        rank = os.environ["RANK"]
        for index in range(500):
            for piece in (f"{rank} {index} ", rank * index * 20, "\\n"):
                os.write(1 + int(rank) % 2, piece.encode())
    """)
    result = cli.run("-n", 4, script, **{"stderr": subprocess.STDOUT} if merged else {}).ok()
    lines = (result.stdout + result.stderr).splitlines()
    assert len(lines) == 2000
    for rank in "0123":
        assert [line for line in lines if line[0] == rank] == [
            f"{rank} {i} {rank * i * 20}" for i in range(500)
        ]


def test_a_slow_half_line_is_not_cut_by_another_ranks_line(cli):
    script = "if [ $RANK = 0 ]; then printf first; sleep 0.7; echo half; else sleep 0.4; echo other; fi"
    assert cli.run("-n", 2, "--no-python", "sh", "-c", script).ok().lines == ["firsthalf", "other"]


@STARTS
def test_a_line_arrives_while_the_rank_runs_on(cli, start):
    job = cli.start("-n", 2, start, "-c", "import time; print('early'); time.sleep(600)")
    job.wait_for("early\n", 2).signal(signal.SIGTERM)
    assert job.wait().returncode == 143


def test_any_bytes_pass_unchanged(cli):
    data = bytes(range(256)) * 3 + b"\r\n\xc3\x28 \xe2\x82 no end"
    (cli.folder / "data").write_bytes(data)
    assert os.fsencode(cli.run("--log-dir=logs", "--no-python", "cat", "data").ok().stdout) == data
    assert (cli.folder / "logs/rank-0.log").read_bytes() == data


def test_lines_of_5_mb_stay_whole(cli):
    result = cli.run("-n", 3, "-c", "import os; print(os.environ['RANK'] * 5_000_000)").ok()
    assert [(set(line), len(line)) for line in result.lines] == [({rank}, 5_000_000) for rank in "012"]


@STARTS
@pytest.mark.parametrize("end", ["os._exit(3)", "os.kill(os.getpid(), 9)", "1 / 0"])
def test_last_words_arrive_before_the_report(cli, start, end):
    code = f"import os; print('x' * 200_000); print('last words', end=''); {end}"
    result = cli.run(start, "--log-dir=logs", "-c", code, stderr=subprocess.STDOUT)
    assert result.stdout.startswith("x" * 200_000 + "\nlast words\nrankrun: job failed")
    assert "last words" in (cli.folder / "logs/rank-0.log").read_text()


FLOOD = """
    import os
    for index in range(100_000):
        os.write(1, b"x" * 999 + b"\\n")
"""


def stalled(cli, *words):
    """A job with 200 MB to print, once it has stopped for want of a reader."""
    job = cli.start("-n", 2, "--log-dir=logs", *words, cli.write(FLOOD), stdout=subprocess.PIPE)
    sizes = []

    def still():
        sizes.append(sum(log.stat().st_size for log in cli.folder.glob("logs/*.log")))
        return len(sizes) > 10 and sizes[-1] == sizes[-10] > 1 << 20

    until(still, "the ranks to be held up")
    assert sizes[-1] < 8 << 20
    return job


def test_a_slow_reader_holds_the_ranks_up_and_loses_nothing(cli):
    job = stalled(cli)
    family, total, most = [psutil.Process(job.pid), *job.descendants()], 0, 0
    while data := job.popen.stdout.read(1 << 20):
        total += len(data)
        if total < 150e6:
            most = max(most, *(process.memory_info().rss for process in family[:3]))
    assert (job.wait().returncode, total) == (0, 200_000_000)
    assert most < 60 << 20


def test_a_reader_that_never_reads_does_not_keep_a_signal_from_ending_the_job(cli):
    job = stalled(cli)
    job.signal(signal.SIGTERM)
    assert job.wait().returncode == 143


def test_a_reader_that_never_reads_does_not_keep_the_timeout_from_ending_the_job(cli):
    job = cli.start("--timeout=1", "--no-python", "yes", stdout=subprocess.PIPE)
    assert job.wait().returncode == 124


@pytest.mark.parametrize("program", [["--no-python", "yes"], ["-c", "while True: print('y')"]])
def test_a_closed_reader_stops_the_job_quietly(cli, program):
    job = cli.start("-n", 2, *program, stdout=subprocess.PIPE)
    assert job.popen.stdout.readline() == b"y\n"
    job.popen.stdout.close()
    result = job.wait()
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("lines", [1, 100_000])
def test_standard_output_that_cannot_be_written_fails_the_job(cli, lines):
    with open("/dev/full", "wb") as full:
        result = cli.run("-n", 2, "--log-dir=logs", "--no-python", "seq", lines, stdout=full)
    report = cli.report()
    assert (result.returncode, report["exit_code"], report["status"]) == (1, 1, "failed")
    [cause] = report["causes"]
    assert cause["kind"] == "output" and "No space left" in cause["message"] in result.stderr
    assert (cli.folder / "logs/rank-1.log").read_text().split()[-1] == str(lines)


def test_also_for_its_last_unfinished_line_but_a_ranks_own_failure_comes_first(cli):
    with open("/dev/full", "wb") as full:
        result = cli.run(
            "-n", 2, "--log-dir=logs", "--no-python", "sh", "-c", "printf x; exit 3", stdout=full
        )
    assert result.returncode == 3
    assert [cause["kind"] for cause in cli.report()["causes"]] == ["exit", "output"]


def test_and_a_launchers_call_raises(cli):
    code = "import rankrun; rankrun.Launcher(1, backend=None).run(print, 'result')"
    with open("/dev/full", "wb") as full:
        result = cli.python("-c", code, stdout=full)
    assert result.returncode == 1 and "JobFailed" in result.stderr and "No space left" in result.stderr


def test_a_signal_that_drops_unread_output_of_finished_ranks_is_no_success(cli):
    job = cli.start("--no-python", "sh", "-c", "seq 50000; touch done", stdout=subprocess.PIPE)
    until((cli.folder / "done").exists, "the rank to finish")
    job.signal(signal.SIGTERM)
    assert job.wait().returncode == 143


def test_closed_standard_streams(cli):
    shell = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    cli.run("-n", 2, "--log-dir=logs", "-c", "print(repr(open(0).read()))", prefix=shell).ok()
    assert (cli.folder / "logs/rank-0.log").read_text() == "''\n"


@STARTS
def test_standard_input_goes_to_rank_0(cli, start):
    code = "import os, sys; print(os.environ['RANK'], len(sys.stdin.buffer.read()))"
    result = cli.run("-n", 3, start, "-c", code, input=b"\xff\n" * 500_000).ok()
    assert result.lines == ["0 1000000", "1 0", "2 0"]


def test_input_that_no_rank_reads_is_left_for_the_shell(cli):
    loop = ["sh", "-c", 'while read word; do "$@" "$word"; done', "sh"]
    assert cli.run("--no-python", "echo", prefix=loop, input="a\nb\nc\n").ok().stdout == "a\nb\nc\n"
