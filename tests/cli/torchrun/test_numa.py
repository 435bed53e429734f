"""--numa-binding, against the files of an invented machine: no test here needs a GPU."""

import os
import sys

import pytest

from rankrun._base.errors import UsageError
from rankrun._cli.torchrun.numa import processors

# One socket has NUMA nodes 0 and 1, and the other node 2. Processors c and c + 12 share a core.
NODES = {0: "0-3,12-15", 1: "4-7,16-19", 2: "8-11,20-23"}
CARDS = {"0000:1B:00.0": 0, "0000:2b:00.0": -1, "0000:3b:00.0": 0, "0000:9b:00.0": 2, "0000:0a:00.0": 1}
ALL = set(range(24))


def cores(*numbers):
    return {cpu for core in numbers for cpu in (core, core + 12)}


@pytest.fixture
def machine(cli):
    """The last card is kept from this container, so the others count from 0."""
    for node, listed in NODES.items():
        cli.write(listed + "\n", f"sys/devices/system/node/node{node}/cpulist")
    for cpu in ALL:
        core, folder = cpu % 12, f"sys/devices/system/cpu/cpu{cpu}"
        pair = core - core % 2
        cli.write(f"{core // 8}\n", f"{folder}/topology/physical_package_id")
        cli.write(f"{core},{core + 12}\n", f"{folder}/topology/thread_siblings_list")
        for level, shared in ((1, f"{core},{core + 12}"), (3, f"{pair}-{pair + 1},{pair + 12}-{pair + 13}")):
            cli.write(f"{level}\n", f"{folder}/cache/index{level}/level")
            cli.write(f"{shared}\n", f"{folder}/cache/index{level}/shared_cpu_list")
    for minor, (address, node) in enumerate(CARDS.items()):
        facts = f"GPU UUID: \t GPU-{minor}abc\nBus Location: \t {address}\nDevice Minor: \t {minor}\n"
        cli.write(facts, f"proc/driver/nvidia/gpus/{address}/information")
        cli.write(f"{node}\n", f"sys/bus/pci/devices/{address.lower()}/numa_node")
        if minor < 4:
            cli.write("", f"dev/nvidia{minor}")
    return str(cli.folder)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [cores(0, 1, 2, 3)] * 3 + [cores(8, 9, 10, 11)]),
        ("socket", [cores(*range(8))] * 3 + [cores(8, 9, 10, 11)]),
        ("exclusive", [cores(0, 1), cores(2), cores(3), cores(8, 9, 10, 11)]),
        ("core-complex", [cores(0, 1), cores(2, 3), cores(0, 1), cores(8, 9)]),
    ],
)
def test_modes(machine, mode, expected):
    assert processors(mode, {}, ALL, machine) == expected


def test_only_visible_cards_and_allowed_processors_count(machine):
    env = {"CUDA_VISIBLE_DEVICES": "3,GPU-1a"}
    assert processors("exclusive", env, {1, 2, 9}, machine) == [{9}, {1, 2}]
    with pytest.raises(UsageError, match="leaves GPU 0 no processor"):
        processors("node", env, {1, 2}, machine)
    with pytest.raises(UsageError, match="MIG-1"):
        processors("node", {"CUDA_VISIBLE_DEVICES": "MIG-1"}, ALL, machine)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize("kind", [[], ["--no-python", sys.executable]], ids=["python", "command"])
def test_ranks_are_bound(cli, kind):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    two_cards = f"""
        from rankrun._cli import main
        from rankrun._cli.torchrun import numa
        numa.processors = lambda *_: [{{{second}}}, {{{first}}}]
        main.main()
    """
    script = cli.write("import os; print(os.environ['RANK'], *os.sched_getaffinity(0))")
    result = cli.python(cli.write(two_cards, "driver.py"), "-n", 2, "--numa-binding", "node", *kind, script)
    assert result.ok().lines == [f"0 {second}", f"1 {first}"]
