"""rankrun.compat.multiprocessing does what torch's does, and names the true cause."""

import inspect
import signal
import sys
from pathlib import Path

import pytest
from support.waiting import until

pytestmark = [pytest.mark.torch, pytest.mark.slow]

SCENES = ["sharing", "surroundings", "endings", "unjoined", "halves", "leaving"]
VARIABLES = dict.fromkeys(["LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"])
PRINTED = f"""\
[0, 1] [0, 1]
2 2.0 [[1.0, 1.0], [2.0, 2.0], [0.0, 0.0]] [0, 1] b'\\x07\\x07'
logged
logged
None
3 True {("as at the top", "SpawnProcess-", True, "PARENT", True, "spawn", SCENES, {"RANK": "5", **VARIABLES, "GLOO_SOCKET_IFNAME": "lo"})}
ProcessRaisedException -- Process 1 terminated with the following error: True [1, None, None] True
ProcessExitedException process 1 terminated with exit code 3 True [1, 3, None] False
ProcessExitedException process 1 terminated with signal SIGKILL True [1, -9, 'SIGKILL'] False
ok [0, 0]
True
1 [3, 0]
False
1 [3, 0]
added up
the caller's exit has waited
""".replace("'PARENT'", "parent")  # noqa: E501


@pytest.mark.parametrize(
    "module",
    ["rankrun.compat.multiprocessing", pytest.param("torch.multiprocessing", marks=pytest.mark.exhaustive)],
)
def test_the_scenes_print_what_they_do_under_torch(cli, module):
    program = Path(__file__).with_name("programs") / "spawned.py"
    done = cli.python(program, module, *SCENES, env=VARIABLES | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=170)
    assert done.ok().stdout == PRINTED
    assert "leaked" not in done.stderr


def test_the_signatures_are_torchs():
    import torch.multiprocessing

    from rankrun.compat import multiprocessing

    def parameters(function):
        return [(one.name, one.default, one.kind) for one in inspect.signature(function).parameters.values()]

    for name in multiprocessing.__all__:
        assert parameters(getattr(multiprocessing, name)) == parameters(getattr(torch.multiprocessing, name))


def test_a_process_that_is_interrupted_alone_has_failed(cli):
    script = cli.write("""
        import os, signal, time
        import rankrun.compat.multiprocessing as mp

        def work(index):
            if index == 1:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(600)

        try:
            mp.spawn(work, nprocs=2)
        except mp.ProcessRaisedException as error:
            print(error.error_index, "KeyboardInterrupt" in str(error))
    """)
    assert cli.python(script).ok().stdout == "1 True\n"


@pytest.mark.proof
def test_the_true_cause_and_the_warm_start_and_the_clean_up(cli):
    script = cli.write("""
        import os, subprocess, time
        import psutil, torch, torch.distributed as dist
        import rankrun.compat.multiprocessing as mp

        class BadBatch(Exception):
            pass

        def train(rank, fault):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/{fault}", rank=rank, world_size=3)
            dist.barrier()
            if rank == 2 and fault == "late":
                open("helper", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
                try:
                    raise BadBatch("number 7")
                finally:
                    dist.destroy_process_group()  # so the others fail first
                    time.sleep(1)
            dist.all_reduce(torch.ones(8 if rank == 1 and fault == "sizes" else 4))

        if __name__ == "__main__":
            for fault in ("late", "sizes"):
                try:
                    mp.spawn(train, (fault,), 3)
                except mp.ProcessRaisedException as error:
                    report, last = error.__cause__.report, str(error).splitlines()[-1]
                    print(error.error_index, report.causes[0].kind, last == "BadBatch: number 7")
                    assert "torch" in report.start.preloaded
            print(psutil.pid_exists(int(open("helper").read())))
    """)
    assert cli.python(script).ok().stdout.splitlines() == ["2 exception True", "1 mismatch False", "False"]


def test_an_unguarded_script_a_fork_and_what_cannot_be_pickled(cli):
    script = cli.write("""
        import threading
        import rankrun.compat.multiprocessing as mp
        print("top", flush=True)
        queue, forks, lock = mp.get_context("spawn").SimpleQueue(), mp.get_context("fork").SimpleQueue(), threading.Lock()
        mp.spawn(lambda index: queue.put(index + 10))
        mp.start_processes(lambda index: forks.put(lock.locked()), start_method="fork")
        print(queue.get(), forks.get())
        try:
            mp.spawn(print, (queue, lock))
        except TypeError as error:
            print(str(error).partition(" cannot")[0])
    """)  # noqa: E501
    assert cli.python(script).ok().stdout.splitlines() == ["top", "10 False", "argument 2 of print"]


@pytest.mark.parametrize("waits", ["context.join()", "time.sleep(600)"])
def test_ctrl_c_reaches_the_processes(cli, waits):
    script = cli.write(f"""
        import time
        import rankrun.compat.multiprocessing as mp

        def work(index):
            try:
                print("began", flush=True)
                time.sleep(600)
            finally:
                print("saved")

        if __name__ == "__main__":
            context = mp.spawn(work, nprocs=2, join=False)
            print("began", flush=True)
            {waits}
    """)
    started = cli.start(script, command=[sys.executable]).wait_for("began", 3)
    others = started.descendants()
    started.signal(signal.SIGINT)
    done = started.wait()
    assert (done.returncode, done.stdout.count("saved")) == (-signal.SIGINT, 2), done
    until(lambda: not any(one.is_running() and one.status() != "zombie" for one in others), "all to end")


def test_later_calls_a_lambda_and_a_call_from_a_spawned_process(cli):
    script = cli.write("""
        import gc, os, threading, weakref
        import rankrun.compat.multiprocessing as mp
        RATE, LOCK = 0.1, threading.Lock()

        class Large:
            pass

        def mask(index, *_):
            with LOCK:
                print(oct(os.umask(0)), flush=True)

        def trial():
            mp.spawn(mask)

        if __name__ == "__main__":
            RATE = 0.5
            os.umask(0o22)
            mp.spawn(lambda index: print(RATE, LOCK.locked()))
            gc.collect(), gc.disable()
            descriptors, large = len(os.listdir("/proc/self/fd")), Large()
            alive = weakref.ref(large)
            mp.spawn(mask, (large,))
            del large
            print(alive(), len(os.listdir("/proc/self/fd")) - descriptors, flush=True)
            os.umask(0o77)
            mp.spawn(mask)
            (child := mp.get_context("spawn").Process(target=trial)).start(), child.join()
    """)
    assert cli.python(script).ok().stdout.splitlines() == ["0.5 False", "0o22", "None 0", "0o77", "0o77"]
