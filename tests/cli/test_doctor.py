"""`rankrun doctor` checks every node of the test cluster, and names each problem."""

import pytest
from cluster.ways import WAYS, interpreter


def doctor(cli, lab, *words, around=()):
    result = cli.run("doctor", *words, prefix=lab.command("login", around))
    table, _, problems = result.stdout.partition("\n\n")
    return result.returncode, {line.split()[0]: line.split()[1:] for line in table.splitlines()[1:]}, problems


@pytest.mark.torch
def test_doctor_passes_an_allocation(cli, lab):
    status, rows, problems = doctor(cli, lab, around=(*WAYS["slurm"].around, "--gres=gpu:2"))
    assert (status, problems) == (0, "No problems found.\n")
    for node in ("node1", "node2"):
        assert rows[node][0] == "ok"
        assert rows[node][4:] == ["2", lab.address(node), "eth0", "ok", "ok", "(gloo)"]


@pytest.mark.torch
def test_doctor_reports_every_problem_and_checks_the_rest(cli, lab):
    with lab.apart("node1", "node3"):
        words = ("--hosts=node[1-3],nowhere,login", interpreter(cli, "/no/python"))
        status, rows, problems = doctor(cli, lab, *words)
    assert status == 1
    assert {node: row[-1] for node, row in rows.items() if row[0] == "ok"} == {
        "node1": "(gloo)",
        "node3": "-",
        "login": "(gloo)",
    }
    for text in ("node2: the interpreter", "nowhere: ssh does not know", "node3: it cannot connect to node1"):
        assert text in problems
