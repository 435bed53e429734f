"""Real trainings whose time goes astray. Each runs until its finding comes, however busy the machine is."""

import json

import pytest
from support import soak_timing
from support.soak_timing import Training, place

pytestmark = [pytest.mark.slow, pytest.mark.torch]


def findings_of(cli, job, awaited):
    started = cli.start(*job.words).wait_for(awaited, timeout=160)
    (cli.folder / "stop").touch()
    result, findings = started.wait().ok(), cli.report()["findings"]
    assert result.stderr.count(awaited) == 2 and result.stderr.endswith(
        f"rankrun: {findings[-1]['message']}\n"
    )
    return [(one["kind"], one["ranks"], one["where"]) for one in findings]


def test_a_slow_disk_is_found_at_its_line_in_the_loaders_worker(cli):
    job = Training(workers=1, slow=[1], line="read", extra=0.3)
    assert findings_of(cli, job, "waiting for rank 1, which was in its DataLoader at") == [
        ("straggler", [1], place("read"))
    ]
    timeline = json.loads((cli.folder / "logs/timeline.json").read_text("utf-8"))
    waits = next(line for line in timeline["lines"] if line["doing"] == "waiting")
    assert waits["source"] == "loss.backward()" and waits["rank"] != 1
    assert max(filter(None, timeline["loading"][1])) > 0.5 and max(filter(None, timeline["memory"][0])) > 1e7
    assert len({max(filter(None, steps)) for steps in timeline["step"]}) == 1


def test_python_code_on_rank_0_is_found(cli):
    job = Training(ranks=2, slow=[0], line="augment", extra=0.1)
    assert findings_of(cli, job, "waiting for rank 0") == [("straggler", [0], place("augment"))]


def test_a_rank_that_is_slow_for_a_third_of_the_time_is_found(cli):
    job = Training(ranks=2, scene="on_and_off", slow=[1], line="log", extra=0.2)
    [(kind, ranks, where)] = findings_of(cli, job, "waiting for rank 1")
    # The close look for the line may fall between two bouts. Then there is none, but no wrong one.
    assert (kind, ranks) == ("straggler", [1]) and where in (place("log"), None)


def test_starved_ranks_and_a_leak_are_found(cli):
    job = Training(ranks=2, costs={"read": 0.1}, scene="leak", seconds=150)
    found = findings_of(cli, job, "grows by")
    assert found[0] == ("input_bound", [0, 1], place("read")) and found[1][0] == "memory_growth"


@pytest.mark.parametrize("scene", ["evaluation", "checkpoint", "unrelated", "pipeline"])
def test_ranks_that_wait_by_design_get_no_note(tmp_path, scene):
    job = Training(ranks=2, costs={"copy": 0.05}, scene=scene, chosen=1, seconds=10)
    assert soak_timing.run(job, tmp_path)[2] == []


def test_without_insight_nothing_is_sampled(cli):
    cli.run("--no-insight", *Training(slow=[1], line="copy", extra=0.2, seconds=9).words).ok()
    assert cli.report()["findings"] == [] and not (cli.folder / "logs/timeline.json").exists()
