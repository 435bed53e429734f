"""`rankrun doctor` checks every node of the test cluster, and names each problem."""

import contextlib
import json
import os
import shutil

import pytest
from cluster import config
from cluster.ways import WAYS, interpreter
from support.running import ROOT

pytestmark = pytest.mark.torch


def doctor(cli, lab, *words, around=()):
    result = cli.run("doctor", *words, prefix=lab.command("login", around))
    table, _, problems = result.stdout.partition("\n\n")
    return result.returncode, {line.split()[0]: line.split()[1:] for line in table.splitlines()[1:]}, problems


def stand_in(cli, cards, faults):
    """The options that give the ranks these GPUs."""
    (cli.folder / "site").mkdir()
    shutil.copy(ROOT / "tests/support/gpu_links_stand_in.py", cli.folder / "site/sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(cli.folder / "site"), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": cards, "GPU_FAULTS": json.dumps(faults)}
    return [f"--env={name}={value}" for name, value in variables.items()]


@contextlib.contextmanager
def throttled(lab, **rates):
    def tc(host, words):
        lab.run(host, ["tc", "qdisc", *words.split()], {"PATH": config.SYSTEM_PATH}, check=True)

    with contextlib.ExitStack() as undo:
        for host, rate in rates.items():
            tc(host, f"add dev eth0 root tbf rate {rate} burst 16k latency 200ms")
            undo.callback(tc, host, "delete dev eth0 root")
        yield


def test_doctor_passes_an_allocation(cli, lab):
    status, rows, problems = doctor(cli, lab, around=WAYS["slurm"].around)
    assert (status, problems) == (0, "No problems found.\n")
    for node in ("node1", "node2"):
        assert rows[node][0] == "ok"
        assert rows[node][4:10] == ["0", lab.address(node), "eth0", "ok", "ok", "(gloo)"]
        assert rows[node][11] in ("MB/s", "GB/s")


def test_gpus_that_torch_cannot_use_are_a_problem(cli, lab):
    status, rows, problems = doctor(cli, lab, around=(*WAYS["slurm"].around, "--gres=gpu:2"))
    assert (status, rows["node1"][4], rows["node1"][9]) == (1, "2", "(gloo)")
    assert problems.startswith("node1, node2: torch's NCCL can use 0 of its 2 GPUs.")
    assert "not compiled with CUDA" in problems


def test_doctor_reports_every_problem_and_checks_the_rest(cli, lab):
    with lab.apart("node1", "node3"):
        words = ("--hosts=node[1-3],nowhere,login", interpreter(cli, "/no/python"))
        status, rows, problems = doctor(cli, lab, *words)
    assert status == 1
    assert {node: "(gloo)" in row for node, row in rows.items() if row[0] == "ok"} == {
        "node1": True,
        "node3": False,
        "login": True,
    }
    for text in ("node2: the interpreter", "nowhere: ssh does not know", "node3: it cannot connect to node1"):
        assert text in problems


@pytest.mark.slow
def test_a_slow_node_and_a_cut_between_two_others_are_both_named(cli, lab):
    rates = {"login": "80mbit", "node1": "80mbit", "node2": "80mbit", "node3": "8mbit"}
    with throttled(lab, **rates), lab.apart("node1", "node2"):
        words = ("--hosts=login,node[1-3]", "--hang-timeout=8", "--json")
        result = cli.run("doctor", *words, prefix=lab.command("login", []))
    found = json.loads(result.stdout)
    assert result.returncode == 1
    assert sorted((one["hosts"], one["text"].partition(".")[0]) for one in found["problems"]) == [
        (["node1", "node2"], "the link is broken"),
        (["node3"], "its links to other nodes are slow"),
    ]
    speeds = {tuple(end["host"] for end in link["ends"]): link["bytes_per_second"] for link in found["links"]}
    assert len(speeds) == 6 and speeds["node1", "node2"] is None
    assert speeds["login", "node3"] < 1.2e6 and speeds["login", "node1"] < 12e6  # what the cable lets through


@pytest.mark.slow
def test_no_fault_of_a_gpu_or_link_hides_another(cli):
    faults = {"5": "dead", "0 1": "slow", "0 2": "crash", "0 4": "error", "1 3": "hang-p2p"}
    words = stand_in(cli, "0,1,2,3,4,5", faults | {"2 4": "corrupt-p2p"})
    result = cli.run("doctor", "--hang-timeout=8", *words)
    assert result.returncode == 1, result
    _, grid, total, *problems = result.stdout.replace(os.uname().nodename + " ", "").split("\n\n")
    assert grid.count("broken") == 2 and grid.count(".") == 8, result
    assert total.startswith("all_reduce on 4 GPUs") and total.endswith("with NCCL_P2P_DISABLE=1"), result
    wanted = [
        ("GPU 5: it fails even alone", "uncorrectable ECC error"),
        ("GPU 0 to GPU 1 (0.4 MB/s, against ", "the link is slow"),
        ("the link is broken", "GPU 0 to GPU 2: its process died: Aborted", "No space left on device"),
        ("only without peer-to-peer", "GPU 1 to GPU 3: Without that variable: it hung for 8 s", "wrong sums"),
    ]
    assert [sum(all(text in one for text in texts) for one in problems) for texts in wanted] == [1] * 4, (
        result
    )
    assert len(problems) == 4, result


def test_chosen_gpus_are_tried_within_and_between_nodes_under_their_own_numbers(cli, lab):
    words = (
        "--hosts=node1:gpus=2+1,node2:gpus=2+3",
        "--json",
        *stand_in(cli, "0,1,2,3", {"1 2": "error-p2p"}),
    )
    found = json.loads(cli.run("doctor", *words, prefix=lab.command("login", [])).stdout)
    links = {
        " ".join(f"{end['host']}:{end['gpu']}" for end in link["ends"]): link["needs"]
        for link in found["links"]
        if link["bytes_per_second"]
    }
    assert links == {
        "node1:1 node1:2": "NCCL_P2P_DISABLE=1",
        "node2:2 node2:3": None,
        "node1:1 node2:2": None,
        "node1:2 node2:3": None,
    }
    assert [one["subject"] for one in found["problems"]] == ["node1 GPU 1 to GPU 2"]
