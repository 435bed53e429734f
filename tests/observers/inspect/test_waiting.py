"""ps, stacks and stop for a job that has no ranks yet, and for a node that has joined another's."""

import json
import signal

import pytest
from support.waiting import until

IDLE = "import time; print('up', flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def listed(cli, count):
    def found():
        entries = json.loads(cli.run("ps", "--json").ok().stdout)
        return len(entries) == count and {entry["kind"]: entry for entry in entries}

    return until(found, "ps to list them")


def joining(port, node_rank):
    return "--nnodes", 2, "--node-rank", node_rank, "--master-port", port


@pytest.mark.parametrize("way", ["coordinator", "joining node", "queue"])
def test_a_job_that_waits_for_nodes_is_listed_and_can_be_stopped(cli, port, way):
    words, kind = {
        "coordinator": (joining(port, 0), "job"),
        "joining node": (joining(port, 1), "node"),
        "queue": (("--via", "queue", "--local-addr", "127.0.0.1", "--cmd", "sh -c 'exec sleep 600'"), "job"),
    }[way]
    job = cli.start(*words, "-c", IDLE)
    entry = listed(cli, 1)[kind]
    assert (entry["state"], entry["ranks"]) == ("waiting", [])
    stacks = cli.run("stacks")
    assert stacks.returncode == 1 and "waiting for nodes" in stacks.stderr, stacks
    assert cli.run("stop").ok().stdout.startswith(f"Stopped {kind}")
    assert job.wait().returncode == 128 + signal.SIGTERM
    assert cli.run("ps").ok().stdout == "No jobs are running.\n"


def test_a_joined_node_shows_its_own_ranks_and_its_coordinator_needs_no_name(cli, port):
    jobs = [cli.start(*joining(port, node), "--nproc-per-node", 2, "-c", IDLE) for node in (0, 1)]
    for job in jobs:
        job.wait_for("up", 2)
    entries = listed(cli, 2)
    assert [rank["rank"] for rank in entries["job"]["ranks"]] == [0, 1, 2, 3]
    assert [rank["rank"] for rank in entries["node"]["ranks"]] == [2, 3]
    assert cli.run("stacks").ok().stdout.startswith("Ranks 0-3 are at")
    assert cli.run("stacks", entries["node"]["id"]).ok().stdout.startswith("Ranks 2-3 are at")
    cli.run("stop", entries["node"]["id"]).ok()
    assert [job.wait().returncode for job in jobs] == [128 + signal.SIGTERM] * 2


def test_a_job_stays_listed_while_it_waits_between_two_attempts(cli, port):
    flags = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{port}")
    leader = cli.start(*flags, "--rdzv-conf", "is_host=1", "--max-restarts", 1, "-c", IDLE)
    other = cli.start(*flags, "--rdzv-conf", "is_host=0", "-c", IDLE).wait_for("up")
    first = listed(cli, 2)["job"]
    other.signal(signal.SIGKILL)
    other.wait()
    leader.wait_for("Restart 1 of 1")
    later = listed(cli, 1)["job"]
    assert (later["id"], later["state"]) == (first["id"], "waiting")
    cli.run("stop").ok()
    assert leader.wait().returncode == 128 + signal.SIGTERM
