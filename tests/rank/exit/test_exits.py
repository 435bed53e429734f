"""The quick exit is taken only where it loses nothing, and the whole one is safe from torch's threads."""

import sys

import pytest

pytestmark = pytest.mark.torch

ALONE = {
    "in_a_cycle": ["cycle.zip"],
    "in_a_handler": ["handler.zip"],
    "in_a_class": ["class.zip"],
    "in_a_library": ["library.zip"],
    "over_a_python_file": ["wrapped.zip"],
    "in_h5py": ["table.h5"],
    "opened_late": ["opened_late"],
    "in_native_code_without_a_file": ["static_object", "elf_destructor"],
    "beside_a_daemon": ["daemon.zip"],
    "in_a_file_store": [],
}


@pytest.mark.slow
def test_each_writer_is_finished_when_it_is_a_calls_only_one(cli, surroundings, contents):
    script = cli.write("""
        import os, sys, rankrun

        def call(name):
            import writers
            os.mkdir(name)
            os.chdir(name)
            getattr(writers, name)()

        with rankrun.Launcher(1, backend=None, preload=["torch"]) as launcher:
            for name in sys.argv[1:]:
                launcher.run(call, name)
    """)
    cli.python(script, *ALONE, env=surroundings).ok()
    if (store := cli.folder / "in_a_file_store/store").exists():
        # That is right only where plain Python leaves it too, as 3.14 does with torch 2.14.
        cli.python("-c", "import writers; writers.in_a_file_store()", env=surroundings).ok()
        assert (cli.folder / "store").exists()
        store.unlink()
    found = {name: contents(cli.folder / name) for name in ALONE}
    assert found == {name: dict.fromkeys(files, "kept") for name, files in ALONE.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "use", "files"),
    [
        (
            "native = ctypes.CDLL(os.environ['SAVER'])",
            "native.use_without_a_file()",
            ["static_object", "elf_destructor"],
        ),
        ("diary = writers.Diary()", "diary", ["opened_late"]),
        ("log = open('log', 'w')", "log.write('kept')", ["log"]),
    ],
    ids=["native code", "a destructor", "a file"],
)
def test_what_a_preloaded_library_holds_is_finished(cli, surroundings, contents, library, use, files):
    cli.write(f"import ctypes, os, writers\n{library}", "app/library.py")
    script = cli.write(f"import library\nlibrary.{use}", "app/main.py")
    result = cli.run("--preload", "torch,library", script, env=surroundings).ok()
    # A library that keeps a file open cannot be shared, so each rank imports it.
    notice = f"rankrun: library was not preloaded: library keeps {cli.folder}/log open\n" * (files == ["log"])
    assert (contents(cli.folder), result.stderr) == (dict.fromkeys(files, "kept"), notice)


@pytest.mark.slow
def test_a_tests_ranks_finish_their_writers_and_spare_what_they_share(cli, surroundings, contents):
    test = cli.write(
        """
        import os, tempfile, pytest, writers

        shared = tempfile.NamedTemporaryFile()

        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("name", ["in_a_cycle", "in_a_class"])
        def test_writes(name):
            assert os.path.exists(shared.name)
            getattr(writers, name)()
        """,
        "suite/test_writes.py",
    )
    cli.python("-m", "pytest", test, env=surroundings | {"TMPDIR": str(cli.folder / "suite")}).ok()
    assert contents(cli.folder) == {"cycle.zip": "kept", "class.zip": "kept"}


@pytest.mark.slow
def test_a_plain_call_skips_finalization_and_one_with_an_open_file_does_not(cli):
    script = cli.write("""
        import os, sys, rankrun

        def witness(write=os.write, is_finalizing=sys.is_finalizing):
            try:
                yield
            finally:
                write(1, b"%r\\n" % is_finalizing())

        def call(name):
            import torch
            torch.distributed.all_reduce(torch.ones(1))
            torch.left = witness(), name and open(name, "w")
            next(torch.left[0])

        with rankrun.Launcher(2) as launcher:
            launcher.run(call, None)
            launcher.run(call, "file")
    """)
    assert cli.python(script).ok().stdout.split() == ["False", "False", "True", "True"]


@pytest.mark.slow
def test_an_exit_handler_takes_as_long_as_it_needs(cli):
    script = cli.write("""
        import ctypes, torch
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(b"sleep 11; echo kept > late")), None)
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"begun")), None)
    """)
    assert cli.run(script).ok().stdout == "begun\n"
    assert (cli.folder / "late").read_text() == "kept\n"


@pytest.mark.slow
def test_a_crash_in_the_exit_work_fails_the_job(cli):
    script = cli.write("""
        import ctypes, torch
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.abort, None, None)
    """)
    result = cli.run(script)
    assert result.returncode == 134 and "SIGABRT" in result.stderr, result


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "quick"])
@pytest.mark.torch_from((2, 10), "it warns of a tensor that an unawaited collective frees during the exit")
def test_finalization_is_safe_from_gloos_threads_and_from_daemons_in_torch(cli, whole):
    script = cli.write(f"""
        import threading, rankrun, torch, torch.distributed as dist

        def compute():
            while True:
                torch.ones(100, 100) @ torch.ones(100, 100)

        def train(turn):
            global model
            torch.open_log = {whole} and open("log", "w")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
            model(torch.ones(4)).sum().backward()
            dist.all_reduce(torch.ones(1000), async_op=True)
            if turn % 2:
                dist.destroy_process_group()
            if turn % 3 == 0:
                threading.Thread(target=compute, daemon=True).start()

        with rankrun.Launcher(2) as launcher:
            for turn in range(6):
                launcher.run(train, turn)
    """)
    assert cli.python(script) == (0, "", "")


@pytest.mark.slow
def test_a_late_peer_still_gets_a_collective_under_way_and_one_in_a_destructor(cli):
    script = cli.write("""
        import os, time, torch, torch.distributed as dist

        class Trainer:
            def __init__(self):
                self.log, self.barrier = open("log", "w"), dist.group.WORLD.barrier

            def __del__(self, write=os.write):
                self.barrier().wait()
                write(1, b"met\\n")

        dist.init_process_group("gloo")
        trainer, value = Trainer(), torch.tensor([7 - dist.get_rank()])
        if dist.get_rank() == 0:
            dist.broadcast(value, 0, async_op=True)
        else:
            time.sleep(2)
            dist.broadcast(value, 0)
            print(value.item())
            time.sleep(2)
    """)
    assert cli.run("-n", 2, script).ok().lines == ["7", "met", "met"]


@pytest.mark.slow
def test_queued_gpu_work_is_finished_unless_the_rank_has_failed(cli):
    """With a stand-in for torch.cuda that has a context on the second of two devices."""
    script = cli.write("""
        import rankrun, torch, torch.distributed as dist

        def call(trouble):
            def synchronize(device):
                print("synchronized", device)
                if trouble == "in a kernel":
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")

            destroy = dist.destroy_process_group
            dist.destroy_process_group = lambda: (print("shut down"), destroy())
            torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 2
            torch.cuda.synchronize, torch._C._cuda_hasPrimaryContext = synchronize, lambda device: device == 1
            assert trouble != "in the function"

        with rankrun.Launcher(1, backend="gloo") as launcher:
            for trouble in ("", "in the function", "in a kernel"):
                try:
                    launcher.run(call, trouble)
                except rankrun.JobFailed as failure:
                    print("failed", "illegal memory access" in str(failure), flush=True)
    """)
    expected = ["synchronized 1", "shut down", "failed False", "synchronized 1", "failed True"]
    assert cli.run(script, command=[sys.executable]).ok().stdout.splitlines() == expected


def test_no_rank_runs_the_destructor_of_an_object_that_later_tests_share(cli):
    test = cli.write(
        """
        import os, shutil, tempfile, pytest

        class Folder:
            def __init__(self):
                self.name = tempfile.mkdtemp(dir=".")

            def __del__(self):
                shutil.rmtree(self.name)

        folder = Folder()

        @pytest.mark.ranks(1, backend=None)
        @pytest.mark.parametrize("turn", range(2))
        def test_finds_it(turn):
            assert os.path.isdir(folder.name)
        """,
        "test_shared.py",
    )
    assert "2 passed" in cli.python("-m", "pytest", test).ok().stdout
