"""`rankrun report --html` and `--trace`: their words, their files, and what a trace has."""

import json
import re

import pytest
from support import made_up_job

from rankrun._cli.page.course import JobCourse

FAILS_ONCE = """
    import os, sys, time
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
    print("up", attempt, rank, flush=True)
    while not os.path.exists("go") or attempt + rank == "00": time.sleep(0.02)
    assert attempt == "1", "bad batch"
"""


@pytest.fixture
def logs(cli):
    return made_up_job.write(cli.folder / "logs", 4, "\udcff")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--html page --trace other", 2, "--html and --trace exclude each other"),
        ("--json --html page", 2, "--json and --html exclude each other"),
        ("--html", 2, "--html needs a value"),
        ("--html --json", 2, "--html needs the name of a file"),
        ("--trace none/page", 1, "cannot write none/page: No such file or directory"),
        ("--html logs", 1, "cannot write logs: Is a directory"),
        ("--html /dev/full", 1, "cannot write /dev/full: No space left on device"),
    ],
)
def test_bad_words(cli, logs, words, status, said):
    result = cli.run("report", logs, *words.split())
    assert (result.returncode, result.stdout) == (status, "") and said in result.stderr, result
    assert [path.name for path in cli.folder.iterdir()] == ["logs"]


@pytest.mark.slow
def test_a_job_has_a_page_once_it_has_ended(cli):
    page = cli.folder / "page.html"
    page.write_text("an earlier page")
    words = "-n", 2, "--max-restarts", 1, "--no-insight", "--log-dir", "logs"
    job = cli.start(*words, cli.write(FAILS_ONCE)).wait_for("up", 2)
    cli.run("top").ok()  # by now it is listed
    early = cli.run("report", "--html", page)
    assert early.returncode == 1 and "has not ended" in early.stderr and page.read_text() == "an earlier page"
    (cli.folder / "go").touch()
    job.wait().ok()
    assert cli.run("report", "--html", page).ok().stdout == f"Wrote {page}. Open it in a browser.\n"
    text = page.read_text()
    assert re.search("The job succeeded in .*, with 1 restart", text) and "There are no waits" in text
    assert re.search("Attempt 1 failed.*AssertionError: bad batch.*</header>", text)
    assert re.search("rank 1&#x27;s log, in attempt 1.*up 0 1\n.*AssertionError: bad batch", text, re.DOTALL)
    # A later job moves those logs aside, and takes their names.
    id = re.search(r"rankrun job ([\w-]+)", text)[1]
    cli.run("-n", 2, "--log-dir", "logs", "-c", "print('another')").ok()
    assert cli.run("report", id, "--html", "-").ok().stdout == text


def test_a_damaged_timeline_is_named(cli, logs):
    (logs / "timeline.json").write_text('{"format": 1, "times": ["soon"]}')
    result = cli.run("report", logs, "--html", "page")
    assert result.returncode == 1 and f"Without {logs}/timeline.json, the rest may open" in result.stderr


def test_a_trace_has_attempts_lines_counters_and_instants(cli, logs):
    cli.run("report", logs, "--trace", "trace.json").ok()
    events = json.loads((cli.folder / "trace.json").read_text())["traceEvents"]
    pids = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    assert list(pids) == [r"job made-up\xff", *(rf"rank {rank} on node0\xff" for rank in range(4))]
    slow, bad = (
        [one for one in events if one["pid"] == pids[rf"rank {rank} on node0\xff"]] for rank in (1, 3)
    )
    assert [(one["name"], one["ts"] / 1e6, one["dur"] / 1e6) for one in slow if one["ph"] == "X"] == [
        ("attempt 1", 20, 480),
        (r"train.py:39\xff", 20, 180),
        (r"data.py:19\xff", 200, 300),
        ("attempt 2", 535, 665),
        (r"data.py:19\xff", 535, 460),
        (r"train.py:39\xff", 995, 205),
    ]
    assert [(one["name"], one["ts"] / 1e6) for one in slow if one["ph"] == "i"] == [("straggler", 175)]
    assert [(one["cat"], one["ts"] / 1e6) for one in bad if one["ph"] == "i"] == [
        ("cause", 498),
        ("cause", 1198),
    ]
    assert [one["args"]["(MB)"] for one in bad if one["name"] == "memory"][-2:] == [5800, 0]


def test_attempts_whose_times_were_dropped_come_before_the_others(logs):
    report, timeline = (json.loads((logs / name).read_text()) for name in ("report.json", "timeline.json"))
    report["attempts"] *= 3
    course = JobCourse("job", report, timeline | {"attempts": timeline["attempts"][1:]})
    assert [round(one.ended) for one in course.attempts] == [175, 350, 525, 1200]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-n 1 -c pass", "The job succeeded in .*too short to be sampled"),
        ("-n 2 --no-python ./missing", "The job failed.*Root cause.*missing"),
        ("-n 2 --timeout 0.3 --no-python sleep 60", "The job timed out.*ranks 0-1: SIGTERM"),
    ],
)
def test_jobs_with_little_to_show(cli, words, said):
    cli.write("#!/missing", "missing")
    (cli.folder / "missing").chmod(0o755)
    cli.run(*words.split())
    assert re.search(said, cli.run("report", "--html=-").ok().stdout, re.DOTALL)
    assert json.loads(cli.run("report", "--trace=-").ok().stdout)["traceEvents"]


def test_a_slow_node_gets_a_lane_and_a_job_with_no_ranks_a_page(cli):
    logs = made_up_job.write(cli.folder / "logs", 256)
    report = json.loads((logs / "report.json").read_text())
    report["findings"][0]["ranks"] = list(range(96, 104))
    (logs / "report.json").write_text(json.dumps(report))
    assert '"name notable"><span>ranks 96-103<' in cli.run("report", logs, "--html=-").ok().stdout
    (logs / "report.json").write_text(json.dumps(report | {"ranks": [], "attempts": [], "causes": []}))
    assert "rankrun: job failed" in cli.run("report", logs, "--html=-").ok().stdout
