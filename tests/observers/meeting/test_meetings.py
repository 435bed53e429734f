"""Real ranks that disagree on how to meet, and healthy ones that only meet in their own way."""

import sys

import pytest
from cluster.ways import SSH

pytestmark = pytest.mark.torch

BEGIN = """
    import os, socket, subprocess, sys, time
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    def own_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
"""
OUTSIDER = "import torch.distributed as d; d.init_process_group('gloo', rank=2, world_size=3); d.barrier()"


def script(cli, *lines):
    return cli.write(BEGIN + "".join(f"    {line}\n" for line in (*lines, "dist.barrier()", "print('done')")))


def assert_mismatch(cli, result, status, ranks, *texts):
    report = cli.report()
    causes = [(cause["kind"], cause["ranks"]) for cause in report["causes"]]
    assert (report["status"], causes) == (status, [("mismatch", ranks)]), result
    assert all(text in result.stderr for text in texts), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("own_port(); dist.init_process_group('gloo')", "MASTER_PORT"),
        ("own_port(); import rankrun; rankrun.init()", "MASTER_PORT"),
        ("dist.init_process_group('gloo', rank=rank, world_size=2 + rank)", "of 3, and rank 0 gave 2"),
    ],
)
def test_ranks_that_cannot_meet_are_stopped(cli, line, words):
    result = cli.run("-n", 2, "--log-dir=logs", script(cli, line))
    assert_mismatch(cli, result, "deadlock", [1], words, line)
    assert result.returncode == 124


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("os.environ['MASTER_ADDR'] = 'localhost'; dist.init_process_group('gloo')", "it runs on node1"),
        (
            "dist.init_process_group('gloo', rank=int(os.environ['LOCAL_RANK']), world_size=3)",
            "not LOCAL_RANK",
        ),
    ],
)
def test_a_script_for_one_node_is_stopped_on_two(cli, lab, line, words):
    result = SSH.run(cli, lab, "--log-dir=logs", script(cli, line))
    assert_mismatch(cli, result, "deadlock", [2], words)


@pytest.mark.slow
def test_a_larger_world_gets_a_note_and_goes_on_when_the_rest_comes(cli):
    name = script(
        cli,
        "print('port', os.environ['MASTER_PORT'], flush=True)",
        "dist.init_process_group('gloo', rank=rank, world_size=3)",
    )
    job = cli.start("-n", 2, name).wait_for("world size of 3, and the job has 2 ranks")
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.stdout.split()[1]}
    cli.run("-c", OUTSIDER, command=[sys.executable], env=place).ok()
    assert job.wait().ok().stdout.count("done") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "keyword", "status"),
    [
        ("--hang-timeout=5", "", "deadlock"),
        ("--on-deadlock=stop", ", timeout=timedelta(seconds=5)", "failed"),
    ],
)
def test_a_time_out_in_a_larger_world_has_the_sizes(cli, option, keyword, status):
    line = f"dist.init_process_group('gloo', rank=rank, world_size=4{keyword})"
    result = cli.run("-n", 2, option, "--log-dir=logs", script(cli, "from datetime import timedelta", line))
    assert_mismatch(cli, result, status, [0, 1], "world size of 4, and the job has 2 ranks")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ("rank=0, world_size=2", "as rank 0, and only one"),
        ("rank=2 * rank, world_size=2", "as rank 2 in a world of 2"),
    ],
)
def test_an_error_from_a_wrong_number_gets_its_reason(cli, keywords, words):
    result = cli.run("-n", 2, "--log-dir=logs", script(cli, f"dist.init_process_group('gloo', {keywords})"))
    cause = cli.report()["causes"][0]
    assert (cause["kind"], cause["ranks"], words in result.stderr) == ("mismatch", [1], True), result


SPAWNER = """
    import os, sys, time
    import torch.distributed as dist, torch.multiprocessing as mp

    def work(number):
        dist.init_process_group("gloo", rank=number, world_size=1)
        open(f"served-{os.environ['RANK']}", "w").close()
        while not (os.path.exists("served-0") and os.path.exists("served-1")):
            time.sleep(0.01)

    if __name__ == "__main__":
        os.environ["MASTER_PORT"] = sys.argv[1] or os.environ["MASTER_PORT"]
        mp.spawn(work)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("is_own", "kind"), [(False, "mismatch"), (True, "exception")])
def test_a_script_that_starts_its_own_ranks_is_told_so(cli, port, is_own, kind):
    result = cli.run("-n", 2, "--log-dir=logs", cli.write(SPAWNER), port if is_own else "")
    assert "starts its own ranks" in result.stderr and "-n 1" in result.stderr, result
    assert (result.returncode, cli.report()["causes"][0]["kind"]) == (1, kind)


@pytest.mark.slow
def test_it_may_do_so_at_a_port_for_each_rank(cli):
    assert cli.run("-n", 2, cli.write(SPAWNER), 0).ok().stderr == ""


@pytest.mark.slow
def test_a_late_rank_at_a_port_that_all_share_is_waited_for(cli, port):
    lines = [f"os.environ['MASTER_PORT'] = '{port}'", "time.sleep(6 * (rank == 0))"]
    result = cli.run("-n", 2, script(cli, *lines, "dist.init_process_group('gloo')")).ok()
    assert (result.lines, "looked for" in result.stderr) == (["done", "done"], False)


@pytest.mark.parametrize("before", ["", "own_port(); "])
def test_each_rank_may_make_a_world_of_one(cli, before):
    result = cli.run("-n", 3, script(cli, f"{before}dist.init_process_group('gloo', rank=0, world_size=1)"))
    assert (result.ok().lines, result.stderr) == (["done"] * 3, "")
