"""Which GPU each rank gets, and which backend the job. There is no GPU here: torch.cuda has a stand-in."""

import shutil
import sys

import pytest
from support.nccl_jobs import is_a_cuda_build
from support.running import ROOT

# Each argument is one rank's GPUs. With cpu: before them, its torch is a CPU build.
AUTO = """
    import os, sys
    build, _, os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1 + int(os.environ["RANK"])].rpartition(":")
    import rankrun, torch, torch.distributed as dist
    asked = {}
    if not build:
        from cuda_stand_in import asked
    rankrun.init()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == len(sys.argv) - 1
    os.write(1, f"{dist.get_rank()} {asked.get('backend', 'gloo')} {asked.get('card')}\\n".encode())
    dist.destroy_process_group()
"""
WHERE = """
    import os, rankrun
    listed = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    print(os.environ["RANK"], listed[int(os.environ["LOCAL_RANK"])], listed[rankrun.current().device])
"""
NO_LIST = {"CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def stand_in(cli):
    shutil.copy(ROOT / "tests/support/cuda_stand_in.py", cli.folder)


@pytest.fixture
def cpu_build():
    if is_a_cuda_build():
        pytest.skip("a template takes a CUDA build's own functions before the stand-in replaces them")


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("gpus", "backend", "cards", "said"),
    [
        (["0,1", "0,1"], "nccl", ["0", "1"], ""),
        (["4", "5"], "nccl", ["4", "5"], ""),
        (["0,1", "0,1", "0,1"], "gloo", ["0", "1", "0"], "ranks 0 and 2 share a GPU"),
        (["", "0,1"], "gloo", [None, "1"], "rank 0 has no GPU"),
        (["0,1", "cpu:0,1"], "gloo", ["0", None], "not a CPU build"),
        (["", "cpu:"], "gloo", [None, None], ""),
    ],
)
def test_all_ranks_agree_on_the_backend(cli, stand_in, gpus, backend, cards, said):
    if "cpu:0,1" in gpus and is_a_cuda_build():
        pytest.skip("the rank without the stand-in would find a real card")
    result = cli.run("-n", len(gpus), "--preload", "torch", cli.write(AUTO), *gpus).ok()
    assert result.lines == [f"{rank} {backend} {card}" for rank, card in enumerate(cards)]
    assert len(result.stderr.splitlines()) == bool(said)
    assert said in result.stderr


@pytest.mark.slow
@pytest.mark.torch
def test_ranks_of_another_launcher_that_share_a_gpu_take_gloo(cli, stand_in):
    words = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    result = cli.python(*words, cli.write(AUTO), "0", "0").ok()
    assert result.lines == ["0 gloo 0", "1 gloo 0"]
    assert result.stderr.count("ranks 0 and 1 share a GPU") == 1


@pytest.mark.torch
def test_an_import_may_ask_for_gpus_and_still_be_shared(cli, stand_in, cpu_build):
    asks = "import os, torch\nPID, SEEN = os.getpid(), (torch.cuda.is_available(), torch.cuda.device_count())"
    cli.write(asks, "asks.py")
    code = "import asks, os, threading, torch; before = threading.active_count(); torch.cuda.is_available()\n"
    code += "print(asks.PID != os.getpid(), *asks.SEEN, threading.active_count() - before)"
    words = ("--preload", "torch,cuda_stand_in,asks", "-c", code)
    result = cli.run(*words, env={"CUDA_VISIBLE_DEVICES": "0,1"}).ok()
    assert (result.stdout, result.stderr) == ("True True 2 1\n", "")


@pytest.mark.slow
@pytest.mark.torch
def test_a_test_module_may_ask_for_gpus_and_still_be_forked(cli, stand_in, cpu_build):
    source = """
        import os, pytest, torch, cuda_stand_in
        import asks_nothing  # the template notices a CUDA build at the next import, as within the real torch
        PID = os.getpid()

        @pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.device_count() < 2, reason="no GPUs")
        @pytest.mark.ranks(2, gpus=2)
        def test_it(rank):
            assert PID != os.getpid()
            assert cuda_stand_in.asked == {"backend": "nccl", "card": "57"[rank]}
    """
    cli.write("", "asks_nothing.py")
    words = ("-m", "pytest", "-q", cli.write(source, "test_it.py"))
    assert "1 passed in" in cli.python(*words, env={"CUDA_VISIBLE_DEVICES": "5,7,9"}).ok().stdout


@pytest.mark.parametrize(
    ("words", "cards"),
    [
        ("--cold", "32"),
        ("--preload decimal", "32"),
        (f"--no-python {sys.executable}", "32"),
        ("--env CUDA_VISIBLE_DEVICES=4,5,6,7", "76"),
        ("--envfile env.sh", "89"),
        ("--env CUDA_VISIBLE_DEVICES=4,5,6,7 --virtual-local-rank", "76"),
    ],
    ids=["cold", "warm", "command", "env", "envfile", "virtual"],
)
def test_chosen_gpus_bind_an_unchanged_script(cli, words, cards):
    cli.write("CUDA_VISIBLE_DEVICES=0,1,9,8", "env.sh")
    result = cli.run("--hosts", "localhost:gpus=3+2", *words.split(), cli.write(WHERE), env=NO_LIST)
    assert result.ok().lines == [f"{rank} {card} {card}" for rank, card in enumerate(cards)]


def test_paddle_counts_within_the_chosen_gpus(cli):
    words = (
        "--framework",
        "paddle",
        "--no-python",
        "sh",
        "-c",
        "echo $FLAGS_selected_gpus $CUDA_VISIBLE_DEVICES",
    )
    assert cli.run("--hosts", "localhost:gpus=2+3", *words, env=NO_LIST).ok().lines == ["0 2,3", "1 2,3"]


def test_a_chosen_gpu_that_the_node_lacks_stops_the_start(cli):
    result = cli.run(
        "--hosts", "localhost:gpus=1+2", "--env", "CUDA_VISIBLE_DEVICES=4,5", "-c", "print('ran')"
    )
    assert (result.returncode, result.stdout) == (125, "")
    assert "names GPU 2, and the job can see 2 there (CUDA_VISIBLE_DEVICES=4,5)" in result.stderr


@pytest.mark.parametrize(("kind", "ranks"), [("xpu", 3), ("auto", 3), ("gpu", None)])
def test_other_accelerators_are_counted_by_torch(cli, kind, ranks):
    stand_in = """
        from types import SimpleNamespace
        xpu = accelerator = SimpleNamespace(is_available=lambda: True, device_count=lambda: 3)
        cuda = SimpleNamespace(is_available=lambda: False)
    """
    cli.write(stand_in, "site/torch.py")
    env = {**NO_LIST, "PYTHONPATH": str(cli.folder / "site")}
    result = cli.run("--nproc-per-node", kind, "--no-python", "echo", "ran", env=env)
    if ranks:
        assert result.ok().lines == ["ran"] * ranks
    else:
        assert (result.returncode, "finds no GPU" in result.stderr) == (2, True)
