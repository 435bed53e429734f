"""`current()` and what it rests on, under the real launchers."""

import json
import random
import shlex
import sys

import pytest

from rankrun._environ import hostlist

# Each process writes a file, since launchers may mix the lines of their ranks.
PROBE = """
import ctypes, dataclasses, json, os, socket, sys, tempfile
from rankrun._environ import master, slurm
from rankrun._environ.placement import current

place = current()
seen = dataclasses.asdict(place) | {"host": socket.gethostname(), "offers": []}
for step in sys.argv[1:]:
    if step == "allocation":
        seen[step] = slurm.allocation(os.environ)[1:]
    elif step == "exchange":
        offer = f"{seen['host']} = {len(seen['offers'])}"
        seen["offers"].append(master.exchange(place, os.environ, offer, 30))
    elif step == "mpi":
        if place.launcher == "mpich":
            mpi, world = ctypes.CDLL("libmpich.so.12"), ctypes.c_int(0x44000000)
        else:
            mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
            world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
        size = ctypes.c_int()
        assert mpi.MPI_Init(None, None) == mpi.MPI_Barrier(world) == 0
        mpi.MPI_Comm_size(world, ctypes.byref(size))
        seen["mpi_size"] = size.value
if "mpi" in sys.argv:
    mpi.MPI_Finalize()
with tempfile.NamedTemporaryFile("w", suffix=".json", dir=".", delete=False) as file:
    json.dump(seen, file)
"""
PYTHON = shlex.quote(sys.executable)
TORCHRUN = f"{PYTHON} -m torch.distributed.run --no-python"
MPIRUN = {
    "openmpi": "mpirun.openmpi --host node2:2,node1:2",
    "mpich": "mpirun.mpich -hosts node2:2,node1:2 -n 4",
}
# Runs its arguments as a batch script. `sbatch --wait` looks too seldom, so a FIFO brings the status back.
SBATCH = """
mkfifo done
sbatch --quiet --output=batch.log $1 --wrap "$(shift; printf '%s ' "$@"); echo \\$? > done"
read status < done
cat batch.log >&2
exit $status
"""


@pytest.fixture
def probe(cluster, tmp_path):
    """Runs the probe under a launcher's command line, and gives what each process saw, by rank."""
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "batch").write_text(SBATCH)

    def run(launcher, steps=""):
        done = cluster.run("login", ["sh", "-c", f"{launcher} {PYTHON} probe.py {steps}"], cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        seen = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
        return sorted(seen, key=lambda place: place["rank"])

    return run


def check(seen, launcher, hosts):
    """Compare every field with the truth: `hosts` holds the number of each rank's node."""
    hosts = [f"node{number}" for number in hosts]
    nodes = list(dict.fromkeys(hosts))
    expected = [
        {
            "launcher": launcher,
            "host": host,
            "rank": rank,
            "world_size": len(hosts),
            "local_rank": hosts[:rank].count(host),
            "local_size": hosts.count(host),
            "node_rank": nodes.index(host),
            "node_count": len(nodes),
        }
        for rank, host in enumerate(hosts)
    ]
    assert [{name: place[name] for name in expected[0]} for place in seen] == expected
    assert len({(place["master_addr"], place["master_port"]) for place in seen}) == 1


@pytest.mark.parametrize(
    ("command", "hosts", "master"),
    [
        ("srun -N3 -n7", "1111223", "node1"),
        ("srun -N3 -n7 -m cyclic", "1231211", "node1"),
        ("srun -N2 --ntasks-per-node=2 --mpi=pmi2", "1122", "node1"),
        ("salloc -N3 -n6 srun --preserve-env -N2 -n2 -w node[2-3]", "23", "node2"),
        ("srun -w node3 -n2", "33", "127.0.0.1"),
    ],
)
def test_srun(cluster, probe, command, hosts, master):
    cluster.restore()  # An earlier job that is still ending would change the layout.
    seen = probe(command)
    check(seen, "slurm", hosts)
    assert seen[0]["master_addr"] == master
    assert seen[0]["master_port"] >= 1024


@pytest.mark.parametrize(("option", "devices"), [("--gres=gpu:2", [0, 1]), ("--gpus-per-task=1", [0, 0])])
def test_the_device_under_srun(probe, option, devices):
    assert [place["device"] for place in probe(f"srun -N1 -n2 {option}")] == devices


@pytest.mark.parametrize(
    ("command", "tasks", "requested", "kind"),
    [
        ("sh batch '-N3 -n6'", [4, 1, 1], True, "sbatch"),
        ("sh batch -N3", [1, 1, 1], False, "sbatch"),
        ("salloc -N3 -n6", [4, 1, 1], True, "salloc"),
        ("srun -w node3 sh batch -N3", [1, 1, 1], False, "sbatch"),
    ],
)
def test_a_job_script_is_not_a_rank(cluster, probe, command, tasks, requested, kind):
    cluster.restore()
    [seen] = probe(command, "allocation")
    assert (seen["launcher"], seen["rank"], seen["world_size"]) == (None, 0, 1)
    assert seen["allocation"] == [cluster.nodes, tasks, requested, kind]


@pytest.mark.parametrize("mpi", MPIRUN)
@pytest.mark.parametrize("steps", ["exchange exchange", "exchange mpi exchange", "mpi exchange exchange"])
def test_mpirun_and_the_exchange_around_mpi(probe, mpi, steps):
    seen = probe(MPIRUN[mpi], steps)
    check(seen, mpi, "2211")
    for place in seen:
        assert place["master_addr"] is None
        assert place["offers"] == ["node2 = 0", "node2 = 1"]
        assert place.get("mpi_size") == (4 if "mpi" in steps else None)


@pytest.mark.parametrize(
    ("mpi", "command"),
    [
        ("openmpi", "mpirun.openmpi --host node1:2,node2:2,node3:2 --map-by node"),
        ("mpich", "mpirun.mpich -hosts node1,node2,node3 -n 6"),
    ],
)
def test_mpirun_in_turns(probe, mpi, command):
    check(probe(command), mpi, "123123")


@pytest.mark.parametrize("mpi", MPIRUN)
def test_mpirun_inside_sbatch(probe, mpi):
    options = "--bind-to none" if mpi == "openmpi" else ""
    seen = probe(f"sh batch '-N3 --ntasks-per-node=2' mpirun.{mpi} {options}", "exchange")
    check(seen, mpi, "112233")
    assert {place["offers"][0] for place in seen} == {"node1 = 0"}


@pytest.mark.parametrize("mpi", MPIRUN)
def test_a_rank_that_never_comes_ends_the_job(cluster, mpi):
    code = (
        "import os, signal; from rankrun._environ import master, placement; place = placement.current()\n"
        "signal.pause() if place.rank == 3 else master.exchange(place, os.environ, 'x', 1)"
    )
    done = cluster.run("login", [*MPIRUN[mpi].split(), sys.executable, "-c", code])
    assert done.returncode != 0
    assert "waited 1 s for all 4 ranks" in done.stderr


@pytest.mark.torch
def test_torchrun_inside_srun(probe):
    meeting = "--nnodes 2 --nproc-per-node 2 --master-addr node1 --master-port 29511"
    seen = probe(f"""srun -w node[1-2] sh -c '{TORCHRUN} {meeting} --node-rank $SLURM_NODEID "$@"' sh""")
    check(seen, "torchrun", "1122")
    assert (seen[0]["master_addr"], seen[0]["master_port"]) == ("node1", 29511)


@pytest.mark.parametrize(
    ("launcher", "command", "hosts", "master"),
    [
        ("slurm", "srun -w node[1-2] --ntasks-per-node=2", "1122", "node1"),
        ("mpich", MPIRUN["mpich"], "2211", None),
        ("openmpi", "srun -w node1 -n1 mpirun.openmpi --oversubscribe -n 2", "11", "127.0.0.1"),
    ],
)
def test_a_launcher_inside_a_worker_of_torchrun(probe, launcher, command, hosts, master):
    worker = "env RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=outer MASTER_ADDR=login MASTER_PORT=1"
    seen = probe(f"{worker} {command}")
    check(seen, launcher, hosts)
    assert seen[0]["master_addr"] == master
    assert seen[0]["master_port"] != 1


def random_hostlist(rng):
    """Up to two bracket groups a name and nothing after the last, which every Slurm release reads alike."""

    def span():
        low, width = rng.choice([0, 1, 7, 8, 97, 998]), rng.randrange(1, 5)
        return f"{low:0{width}}" + rng.choice(["", f"-{low + rng.randrange(5):0{rng.choice([1, width])}}"])

    def item():
        stems = rng.choices(["n", "gpu-a-", "rack1x", "Node_", "c.d"], k=rng.choice([1, 1, 2]))
        name = "".join(f"{stem}[{','.join(span() for _ in range(rng.randrange(1, 4)))}]" for stem in stems)
        return rng.choice([name, name, name, "login", "n007", ""])

    return rng.choice([",", " "]).join([*(item() for _ in range(rng.randrange(4))), "last"])


def test_hostlists_against_scontrol(cluster):
    rng = random.Random(6)
    texts = [random_hostlist(rng) for _ in range(200)]
    script = 'for text; do echo $(scontrol show hostnames "$text"); done'
    done = cluster.run("login", ["sh", "-c", script, "sh", *texts])
    assert done.stderr == ""
    for text, line in zip(texts, done.stdout.splitlines(), strict=True):
        assert hostlist.expand(text) == line.split(), text
