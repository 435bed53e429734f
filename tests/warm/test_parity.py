"""A program cannot tell a forked rank from a fresh one, or either from plain Python."""

import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support.running import ROOT

pytestmark = pytest.mark.torch

PROGRAMS = Path(__file__).with_name("programs")
STARTS = {"warm": [], "cold": ["--cold"]}


@pytest.fixture
def run(cli):
    """Runs a program as `start` says, having made sure that a warm start is what it would get."""

    def run(start, *words, n=1, **options):
        if start == "python":
            return cli.python("-u", *words, **options)
        plan = json.loads(cli.run("--dry-run", "--json", *STARTS[start], *words).ok().stdout)
        assert plan["start"] == start, plan["why"]
        return cli.run("-n", n, *STARTS[start], *words, **options)

    return run


def printed(result):
    return [json.loads(line) for line in result.ok().lines]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["app/identity.py"],
        ["link.py"],
        ["app"],
        ["-m", "app.identity"],
        ["-m", "app"],
        ["-c", (PROGRAMS / "identity.py").read_text()],
    ],
    ids=["script", "symlink", "folder", "module", "package", "code"],
)
def test_the_interpreter_looks_the_same(run, tmp_path, words):
    (tmp_path / "app").mkdir()
    for name in ("identity.py", "__main__.py"):
        shutil.copy(PROGRAMS / "identity.py", tmp_path / "app" / name)
    (tmp_path / "link.py").symlink_to("app/identity.py")
    plain, warm, cold = (
        printed(run(start, *words, "--help", "", "a b", input="typed")) for start in ("python", *STARTS)
    )
    for key, value in plain[0].items():
        assert (warm[0][key], cold[0][key]) == (value, value), key


@pytest.mark.slow
def test_each_rank_draws_its_own_numbers_until_it_seeds(run):
    draws = [
        *printed(run("warm", PROGRAMS / "draws.py", n=3)),
        *printed(run("python", PROGRAMS / "draws.py")),
    ]
    for source in draws[0]["unseeded"]:
        assert len({draw["unseeded"][source] for draw in draws}) == 4, source
    assert [draw["seeded"] for draw in draws] == [draws[-1]["seeded"]] * 4


@pytest.mark.slow
def test_a_variable_set_before_an_import_counts(run, cli):
    script = cli.write("""
        import os, sys
        preloaded = "numpy" in sys.modules
        import numpy
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        import torch
        print(preloaded, torch.get_num_threads() == min(2, len(os.sched_getaffinity(0))))
    """)
    assert run("warm", script, n=2).ok().lines == ["True True"] * 2


@pytest.mark.slow
def test_a_variable_set_before_torchs_own_late_import_counts(run, cli):
    script = cli.write("""
        import os, torch
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD([torch.ones(1)])
        print(torch._dynamo.config.verbose)
    """)
    assert run("warm", script).ok().lines == ["True"]


def test_a_rank_that_is_read_at_import_is_each_ranks_own(run, cli):
    cli.write("import os, numpy\nRANK = os.environ['RANK']", "settings.py")
    script = cli.write("import settings\nprint(settings.RANK)")
    assert run("warm", script, n=2).ok().lines == ["0", "1"]


@pytest.mark.slow
def test_workers_and_thread_pools_work_after_the_fork(run):
    result = run("warm", PROGRAMS / "workers.py", n=2, env={"OMP_NUM_THREADS": "2"})
    batches = [[[[index**2, rank] for index in range(4)]] for rank in (0, 1)]
    assert printed(result) == [{"fork": own, "spawn": own, "threads": 250_000} for own in batches]
    assert result.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(("start", "code"), [("warm", 0), ("warm", 3), ("cold", 0)])
def test_nothing_is_lost_at_exit(run, tmp_path, start, code):
    folder = tmp_path / "left"
    folder.mkdir()
    result = run(start, PROGRAMS / "untidy.py", folder, code)
    assert result.returncode == code, result
    assert result.lines == ["atexit comes after threads: True", "buffered output", "native exit handler"]
    assert code or result.stderr == ""

    contents = {file.name: file.read_bytes() for file in folder.iterdir()}
    contents["packed.gz"] = gzip.decompress(contents["packed.gz"])
    with zipfile.ZipFile(folder / "archive.zip") as archive:
        contents["archive.zip"] = archive.read("member")
    names = "text table packed.gz archive.zip saver generator in_library atexit finalize log process"
    assert contents == dict.fromkeys(f"{names} thread future stdio".split(), b"kept")


@pytest.mark.slow
@pytest.mark.parametrize("start", STARTS)
def test_busy_daemon_threads_neither_delay_nor_disturb_the_exit(run, start):
    assert run(start, PROGRAMS / "daemons.py", timeout=60) == (0, "end\n", "")


@pytest.mark.slow
def test_an_owner_is_finalized_before_a_file_deep_inside_it(run, cli, tmp_path):
    script = cli.write("""
        import torch
        from types import SimpleNamespace as Part

        class Saver:
            def __del__(self):
                self.part.inner.file.write("kept")

        part = Part(inner=Part(file=open("kept", "w")))
        saver = Saver()
        saver.part = part
        del part
    """)
    assert run("warm", script) == (0, "", "")
    assert (tmp_path / "kept").read_text() == "kept"


def test_files_are_closed_for_a_program_that_freezes_the_collector(run, cli, tmp_path):
    script = cli.write("""
        import gc, torch
        torch.kept = open("kept", "w")
        torch.kept.write("kept")
        gc.freeze()
    """)
    run("warm", script).ok()
    assert (tmp_path / "kept").read_text() == "kept"


def test_a_ddp_model_that_outlives_its_group_does_not_deadlock(run, cli):
    script = cli.write("""
        import os, weakref, torch, torch.distributed as dist
        import torch._dynamo  # DDP's own import of it would leave the model in a cycle

        def train():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            model(torch.ones(1)).backward()
            dist.all_reduce(torch.ones(1))
            group = weakref.ref(dist.group.WORLD)
            dist.destroy_process_group()
            weakref.finalize(model.reducer, lambda: print("the group is still held:", bool(group())))
            return group

        dist.init_process_group("gloo")
        print("and then freed:", train()() is None)
    """)
    assert run("warm", script).ok().lines == ["and then freed: True", "the group is still held: True"]


@pytest.mark.slow
def test_the_example_trains_the_same_warm_and_cold(run):
    warm, cold = (run(start, ROOT / "examples/train_ddp.py", "--steps", 40, n=2).ok() for start in STARTS)
    assert (warm.stdout, warm.stderr) == (cold.stdout, "")
    *steps, last = warm.stdout.splitlines()
    assert last == "trained on 2 ranks"
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1]) / 2


@pytest.mark.slow
def test_the_example_finds_everything_imported_from_its_second_run(cli):
    def start():
        cli.run("--log-dir=logs", ROOT / "examples/train_ddp.py", "--steps", 1).ok()
        return cli.report()["start"]

    first, second = start(), start()
    assert "torch" in first["preloaded"] and "torch._dynamo" in first["why"]
    assert {"torch", "torch._dynamo"} <= set(second["preloaded"]) and second["why"] == ""
