"""Shipping to real nodes. A project in the login node's /dev/shm is one that they do not see."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
from cluster import config
from cluster.ways import each_way
from support.projects import contents, make, other_versions, sparse
from support.waiting import until

PATH = "/dev/shm/my project"
STATE = "/run/state"
SAVES = """
    import os, socket, lib
    open(f"from-{os.environ['RANK']}", "w").write(f"{lib.VERSION} {os.getcwd()}")
"""


class Laptop:
    """The login node, with the project. Each node has a home of its own, unless `homes` is "shared"."""

    def __init__(self, cli, lab):
        self._cli, self._lab = cli, lab
        self.root = make(lab.path("login", PATH), {"train.py": SAVES, "lib.py": "VERSION = 1"})
        self.bashrc = lab.path("login", f"{config.HOME}/.bashrc")
        self.bashrc.write_text(f"export XDG_STATE_HOME={STATE}\n")

    def start(self, *words, around=(), **options):
        env = {"XDG_STATE_HOME": str(self._cli.folder / "state")}
        prefix = self._lab.command("login", ["env", "-C", PATH, *around], env)
        return self._cli.start(*words, prefix=prefix, **options)

    def run(self, *words, **options):
        return self.start(*words, **options).wait()

    def copy_on(self, node):
        [folder] = self._lab.path(node, STATE).glob("rankrun/projects/*/*/copy/my project")
        return folder


@pytest.fixture
def laptop(cli, lab):
    made = Laptop(cli, lab)
    yield made
    made.bashrc.unlink(missing_ok=True)
    for host in lab.holders.keys() - {"switch"}:
        for folder in (PATH, STATE, f"{config.HOME}/.local/state/rankrun/projects"):
            shutil.rmtree(lab.path(host, folder), ignore_errors=True)


@pytest.mark.torch
def test_a_project_trains_on_nodes_that_lack_it_and_its_checkpoint_is_here(laptop):
    model = "import torch\ndef build(): return torch.nn.Linear(2, 1)"
    train = """
        import torch, torch.distributed as dist
        from nets.small import build
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(build())
        model(torch.ones(2)).sum().backward()
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "checkpoints/last.pt")
    """
    make(laptop.root, {"nets/small.py": model, "train.py": train, ".gitignore": "checkpoints"})
    laptop.run("init", command=["git"]).ok()
    (laptop.root / "checkpoints").mkdir()
    laptop.run("--hosts", "node1,node2", "train.py").ok()
    [saved] = (laptop.root / "checkpoints").iterdir()
    assert saved.read_bytes() == (laptop.copy_on("node1") / "checkpoints/last.pt").read_bytes() != b""


@each_way("ssh", "slurm", "mpich")
def test_nodes_with_one_home_share_one_copy(laptop, way):
    laptop.bashrc.unlink()
    laptop.run(*way.words, *["--mpi-ranks"] * ("mpi" in way.words), "train.py", around=way.around).ok()
    [said] = {(laptop.root / f"from-{rank}").read_text() for rank in range(3)}
    assert re.fullmatch(r"1 /.*/projects/.*/my project", said) and other_versions(laptop.root) == {}


def test_a_shared_folder_costs_no_copy_and_has_no_limit(login, cli, lab):
    sparse(cli.folder / "data", 5 * 10**9)
    done = login("--hosts", "node1,node2", "-c", "import os; print(os.getcwd(), *os.listdir())").wait().ok()
    assert (
        done.stdout.count(f"{cli.folder} ") == 2
        and ".rankrun" not in done.stdout
        and "copy" not in done.stderr
    )


def test_a_node_s_own_folder_is_used_only_if_it_has_these_very_files(laptop, lab):
    for node, version in (("node1", 1), ("node2", 0)):
        make(lab.path(node, PATH), {"train.py": SAVES, "lib.py": f"VERSION = {version}", "data/x": node})
    said = laptop.run("--hosts", "node1,node2,localhost", "train.py").ok().stderr
    assert "on node1 has these very files" in said and "on node2 has other files, such as lib.py" in said
    assert (
        lab.path("node1", f"{PATH}/from-0").read_text() == (laptop.root / "from-2").read_text() == f"1 {PATH}"
    )
    assert (laptop.root / "from-1").read_text().startswith(f"1 {STATE}/")
    assert (
        os.readlink(laptop.copy_on("node2") / "data") == f"{PATH}/data"
        and not (laptop.root / "data").exists()
    )
    make(lab.path("node1", PATH), {"from-1": (laptop.root / "from-1").read_text(), "from-2": f"1 {PATH}"})
    make(lab.path("node1", PATH), {"deleted/__init__.py": ""})
    assert "such as deleted," in laptop.run("--hosts", "node1", "--no-fetch", "train.py").ok().stderr
    assert "on node1 is not here yet" in laptop.run("--hosts", "node2", "train.py").ok().stderr
    refused = laptop.run("--hosts", "node3", "--ship", "never", "train.py")
    assert refused.returncode == 125 and f"{PATH} does not exist here" in refused.stderr


def test_a_restart_finds_its_checkpoint_on_a_new_node(laptop, lab):
    resumes = """
        import os, socket, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if os.environ["RANK"] == "0":
                open("checkpoint", "w").write("step 5")
            print("saved")
            time.sleep(600)
        print(socket.gethostname(), open("checkpoint").read())
    """
    make(laptop.root, {"train.py": resumes})
    words = "--hosts", "node[1-3]", "--nnodes", 2, "--max-restarts", 1, "--node-timeout", 4, "--grace", 0
    job = laptop.start(*words, "train.py").wait_for("saved", 2)
    lab.kill("node2")
    done = job.wait().ok()
    assert {"node1 step 5", "node3 step 5"} <= set(done.lines)
    assert "what the ranks wrote on node2 has not come back" in done.stderr


def test_what_a_rank_writes_in_the_folder_itself_reaches_the_copies(laptop):
    resumes = """
        import os, sys
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            print(os.listdir("out"))
        elif os.environ["RANK"] == "0":
            open("out/checkpoint", "w")
            sys.exit(1)
    """
    make(laptop.root, {"train.py": resumes, ".gitignore": "out"})
    (laptop.root / "out").mkdir()
    laptop.run("init", command=["git"]).ok()
    done = laptop.run("--hosts", "localhost,node1", "--max-restarts", 1, "train.py").ok()
    assert done.lines == ["['checkpoint']"] * 2


@pytest.fixture
def slow(lab):
    """Limits what a host sends, so that a transfer can be caught half-way."""

    def limit(host):
        shaping = "tc qdisc add dev eth0 root tbf rate 16mbit burst 32k latency 1s"
        lab.run(host, shaping.split(), check=True)

    yield limit
    for host in lab.hosts:
        lab.run(host, ["tc", "qdisc", "delete", "dev", "eth0", "root"])


def test_a_cut_link_leaves_no_half_file_and_fetch_goes_on(laptop, lab, slow):
    def staged():
        return sum(file.stat().st_size for file in laptop.root.glob(".rankrun-*/[0-9a-f]*"))

    slow("node1")
    code = "import os; open('model', 'wb').write(os.urandom(60 << 20))"
    job = laptop.start("--hosts", "node1", "--node-timeout", 4, "-c", code)
    until(staged, "the first bytes", 60)
    lab.cut("node1")
    failed, had = job.wait(), staged()
    lab.heal("node1")
    assert failed.returncode == 1 and "on node1 has not come back: it has been silent" in failed.stderr
    again = laptop.start("fetch", re.search(r"`rankrun fetch (\S+)`", failed.stderr)[1])
    until(lambda: (size := staged()) > had or not size >= had, "the transfer to go on", 60)
    assert staged() > had
    again.signal(signal.SIGINT)
    assert again.wait().returncode == 130 and not (laptop.root / "model").exists()
    lab.run("node1", ["tc", "qdisc", "delete", "dev", "eth0", "root"], check=True)
    laptop.run("fetch").ok()
    assert (laptop.root / "model").read_bytes() == (laptop.copy_on("node1") / "model").read_bytes()
    assert not list(laptop.root.glob(".rankrun-*"))


def test_a_full_disk_at_either_end(laptop, lab):
    def resize(host, folder, size):
        lab.run(host, ["mount", "-o", f"remount,size={size}", folder], check=True)

    lab.path("node1", STATE).mkdir()
    lab.run("node1", ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", STATE], check=True)
    try:
        (laptop.root / "weights").write_bytes(os.urandom(12 << 20))
        refused = laptop.run("--hosts", "node1,node2", "-c", "print('ran')")
        assert (refused.returncode, refused.stdout) == (125, "") and contents(laptop.copy_on("node1")) == {}
        assert re.search(r"node1.*no room.*weights: No space left.*XDG_STATE_HOME", refused.stderr, re.DOTALL)

        resize("node1", STATE, "64m")
        resize("login", "/dev/shm", "16m")
        failed = laptop.run("--hosts", "node1", "-c", "import os; open('weights', 'ab').write(b'more')")
        assert failed.returncode == 1 and "cannot write weights: No space left" in failed.stderr
        assert (laptop.root / "weights").stat().st_size == 12 << 20 and not list(
            laptop.root.glob(".rankrun-*")
        )
    finally:
        resize("login", "/dev/shm", "50%")
    laptop.run("fetch").ok()
    lab.run("node1", ["umount", "--lazy", STATE], check=True)
    assert (laptop.root / "weights").read_bytes().endswith(b"more")


def test_ranks_get_their_grace_when_the_launcher_is_lost_and_what_they_save_is_fetched(laptop, lab):
    saves = """
        import signal, sys, time
        def save(*_):
            print("x" * 3_000_000)
            time.sleep(1)
            open("checkpoint", "w").write("whole")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("began")
        time.sleep(600)
    """
    make(laptop.root, {"train.py": saves})
    job = laptop.start("--hosts", "node1", "train.py").wait_for("began")
    job.signal(signal.SIGKILL)
    until(lambda: not lab.processes("node1"), "the node to end its ranks", 60)
    laptop.run("fetch").ok()
    assert (laptop.root / "checkpoint").read_text() == "whole"


def test_pytest_runs_in_the_copies(laptop):
    tests = """
        import pathlib, pytest, lib
        HERE = pathlib.Path(__file__).parent
        pytestmark = pytest.mark.ranks(2, backend=None)

        @pytest.mark.parametrize("file", [HERE / "conftest.py", f"{HERE}{'/.' * 100}"], ids=["a", "b"])
        def test_good(rank, file, answer):
            assert "projects" in HERE.parts and pathlib.Path(file).exists() and lib.double(answer) == 42
            (HERE / f"ran-{rank}").touch()

        def test_bad(rank):
            assert rank == 0
    """
    conftest = "import pytest\n@pytest.fixture\ndef answer(): return 21"
    files = {
        "tests/test_it.py": tests,
        "tests/conftest.py": conftest,
        "lib.py": "def double(x):\n    return 2 * x",
    }
    make(laptop.root, files)
    words = "--ranks-hosts", "node1,node2", "--cov", ".", "--cov-report", "json", f"{PATH}/tests"
    said = laptop.run(*words, command=[sys.executable, "-m", "pytest"]).stdout
    assert (
        "1 failed, 2 passed" in said and "tests/test_it.py:11: AssertionError" in said and STATE not in said
    )
    assert {"ran-0", "ran-1"} <= contents(laptop.root / "tests").keys()
    assert json.loads((laptop.root / "coverage.json").read_text())["files"]["lib.py"]["executed_lines"] == [
        1,
        2,
    ]
