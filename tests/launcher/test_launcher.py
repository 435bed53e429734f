"""Launcher, from inside this process and from programs of its own."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.waiting import alive, until

import rankrun


def plain(n=2, **options):
    return rankrun.Launcher(n, backend=None, timeout=100, **options)


def failure(launcher, function, *args):
    with pytest.raises(rankrun.JobFailed) as caught:
        launcher.run(function, *args)
    return caught.value


def on_rank_1(action):
    return lambda: action() if rankrun.current().rank == 1 else time.sleep(600)


def test_values_come_back_in_rank_order():
    def work(base, *, fn, n):
        place = rankrun.current()
        time.sleep(0.05 * (place.world_size - place.rank))
        return base + place.rank, fn, n

    assert plain(3).run(work, 10, fn="f", n=None) == [(10, "f", None), (11, "f", None), (12, "f", None)]


def test_the_placement():
    places = plain().run(rankrun.current)
    for rank, place in enumerate(places):
        assert (place.rank, place.local_rank, place.world_size, place.local_size) == (rank, rank, 2, 2)
        assert (place.node_rank, place.node_count, place.launcher) == (0, 1, "rankrun")
        assert (place.master_addr, place.master_port) == ("127.0.0.1", places[0].master_port)


def test_each_call_gets_fresh_ranks_from_imports_done_once(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import os\nimporter, marks = os.getpid(), []")
    monkeypatch.syspath_prepend(tmp_path)

    def visit():
        heavy = sys.modules["heavy"]
        heavy.marks.append(1)
        return heavy.importer, len(heavy.marks), os.getpid()

    with plain(preload=["heavy"]) as launcher:
        importers, marks, pids = map(set, zip(*launcher.run(visit), *launcher.run(visit), strict=True))
        assert (len(importers), marks, len(pids)) == (1, {1}, 4)
        assert not any(map(alive, pids))


def test_each_call_sees_the_callers_present_variables_and_folder(tmp_path, monkeypatch):
    with plain(1, preload=["json"], env={"GIVEN": "g"}) as launcher:
        look = lambda: (os.environ.get("LATER"), os.environ["GIVEN"], os.getcwd())  # noqa: E731
        assert launcher.run(look) == [(None, "g", os.getcwd())]
        monkeypatch.setenv("LATER", "1")
        monkeypatch.chdir(tmp_path)
        assert launcher.run(look) == [("1", "g", str(tmp_path))]


def test_a_failure_carries_the_report_and_the_ranks_own_exception(capfd):
    error = failure(plain(), on_rank_1(lambda: {}["key"]))
    assert (type(error.__cause__), error.__cause__.args) == (KeyError, ("key",))
    [cause] = error.report.causes
    assert (error.report.status, error.report.exit_code) == ("failed", 1)
    assert (cause.kind, cause.ranks, len(error.report.ranks)) == ("exception", [1], 2)
    assert str(error).startswith("rankrun: job failed") and '{}["key"]' in str(error)
    assert capfd.readouterr() == ("", "")


def test_an_exception_that_cannot_travel_leaves_its_text():
    def unpicklable():
        raise ValueError("held", threading.Lock())

    def huge():
        raise ValueError("held", b"x" * 50_000_000)

    for action in (unpicklable, huge):
        error = failure(plain(), on_rank_1(action))
        assert "ValueError: ('held'" in str(error) and len(str(error)) < 5000


def test_the_launcher_stays_usable_after_every_kind_of_failure():
    with rankrun.Launcher(2, backend=None, preload=["json"]) as launcher:
        for action, kind, code in [
            (lambda: 1 / 0, "exception", 1),
            (lambda: sys.exit(3), "exit", 3),
            (lambda: sys.exit(0), "left_early", 1),
            (lambda: os._exit(0), "left_early", 1),
            (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal", 137),
            (lambda: os.kill(os.getppid(), signal.SIGKILL), "node_lost", 125),
        ]:
            report = failure(launcher, on_rank_1(action)).report
            assert (report.causes[0].kind, report.exit_code) == (kind, code)
            assert launcher.run(abs, -1) == [1, 1]


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["guardian", "agent", "template"])
def test_a_helper_that_dies_between_calls_is_replaced(no_leaks, depth):
    with plain(preload=["json"]) as launcher:
        launcher.run(int)
        helpers = sorted(no_leaks.processes(), key=lambda process: len(process.parents()))
        helpers[depth - 1].kill()
        until(lambda: not any(map(alive, helpers[depth - 1 :])))
        assert launcher.run(int) == [0, 0]


def test_the_timeout_is_for_each_call():
    with rankrun.Launcher(1, backend=None, timeout=2.5, preload=["json"]) as launcher:
        report = failure(launcher, time.sleep, 600).report
        assert (report.status, report.exit_code) == ("timeout", 124)
        assert launcher.run(int) == [0]


def test_what_cannot_be_pickled_gets_one_message():
    with pytest.raises(Exception, match=r"pickle") as caught:
        plain().run(print, threading.Lock())
    assert not isinstance(caught.value, rankrun.JobFailed)
    text = str(failure(plain(3), threading.Lock))
    assert text.count("cannot be pickled") == 1 and "ranks 0-2" in text and "/rankrun/_" not in text


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"n": "2"}, {"timeout": -1}, {"env": {"A=": ""}}, {"via": "x"}]
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=r"must be|cannot name"):
        rankrun.Launcher(**options)


def test_run_script(cli, capfd):
    script = cli.folder / cli.write("import sys; print(sys.argv[1:]); sys.exit(len(sys.argv) - 3)")
    report = plain(log_dir=cli.folder / "logs").run_script(script, "--help", "")
    assert (report.status, report.exit_code, [rank.exit_code for rank in report.ranks]) == ("ok", 0, [0, 0])
    assert [vars(rank) for rank in report.ranks] == cli.report()["ranks"]
    assert capfd.readouterr().out == "['--help', '']\n" * 2
    with pytest.raises(rankrun.JobFailed, match="exited with code 1"):
        plain().run_script(script, "a", "b", "c")
    with pytest.raises(ValueError, match=r"missing\.py"):
        plain().run_script("missing.py")


def test_output_follows_a_replaced_stream(tmp_path):
    with open(tmp_path / "out", "w") as file, contextlib.redirect_stdout(file):
        print("before")
        plain().run(print, "é")
        print("after")
    assert (tmp_path / "out").read_text() == "before\né\né\nafter\n"


def test_launchers_in_threads_and_in_ranks():
    def outer(base):
        return rankrun.Launcher(2, backend=None).run(lambda: base + rankrun.current().rank)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda base: plain(1).run(outer, base), [0, 10])) == [[[0, 1]], [[10, 11]]]


def test_many_calls_pile_nothing_up(no_leaks):
    def held():
        return [process.num_fds() for process in [psutil.Process(), *no_leaks.processes()]]

    with plain(preload=["json"]) as launcher:
        launcher.run(int)
        before, threads = sum(held()), threading.active_count()
        for _ in range(30):
            launcher.run(int)
        until(lambda: sum(held()) <= before and threading.active_count() <= threads, "counts to be as before")
        assert [
            child for process in no_leaks.processes() for child in process.children() if not alive(child)
        ] == []


def test_the_caller_needs_no_guard_and_is_left_as_it_was(cli):
    script = """
        import os, signal, subprocess, rankrun
        def state():
            return dict(os.environ), [signal.getsignal(number) for number in range(1, 32)]
        print("top")
        os.register_at_fork(before=lambda: print("forked"))
        before, child = state(), subprocess.Popen(["sh", "-c", "read x; exit 9"], stdin=subprocess.PIPE)
        print(rankrun.Launcher(2, backend=None).run(lambda: 5), state() == before, child.poll())
        child.communicate()
        print(child.returncode)
    """
    assert cli.python(cli.write(script)).ok().stdout == "top\n[5, 5] True None\n9\n"


WAITING = """
    import os, time, rankrun
    def work():
        try:
            print("ready")
            while True:
                time.sleep(0.05)
        finally:
            print("saved")
    launcher = rankrun.Launcher(2, backend=None, preload=["json"]).__enter__()
    launcher.run(int)
    if os.fork() == 0:  # a copy of the caller, such as a DataLoader worker, must not keep the job alive
        os.read(0, 1)
        os._exit(0)
    try:
        launcher.run(work)
    except KeyboardInterrupt:
        print("again", launcher.run(int))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_caller_ends_its_ranks(cli, number):
    job = cli.start(cli.write(WAITING), command=[sys.executable], stdin=-1).wait_for("ready", 2)
    family = [process for process in job.descendants() if "script.py" not in process.cmdline()]
    job.signal(number)
    result = job.wait()
    until(lambda: not any(map(alive, family)), "the job to end", 5)
    if number == signal.SIGINT:
        assert result.ok().lines == ["again [0, 0]", "ready", "ready", "saved", "saved"]


def test_current_in_a_plain_process(cli):
    code = "import rankrun; place = rankrun.current(); print(place.rank, place.world_size, place.node_count)"
    assert cli.python("-c", code).ok().stdout == "0 1 1\n"


@pytest.mark.torch
def test_the_group_is_ready_and_large_tensors_travel_by_value(cli):
    script = """
        import torch, torch.distributed as dist, rankrun
        def add(tensor):
            place = rankrun.init()
            tensor += place.rank
            dist.all_reduce(tensor)
            return tensor
        def stumble():
            assert dist.get_rank() == 0
            dist.barrier()
        with rankrun.Launcher(2) as launcher:
            try:
                launcher.run(stumble)
            except rankrun.JobFailed as error:
                print(repr(error.__cause__), [cause.ranks for cause in error.report.causes])
            given = torch.ones(25_000_000)
            print([(len(sum), sum.min().item(), sum.max().item()) for sum in launcher.run(add, given)])
        print(given.max().item(), dist.is_initialized())
    """
    result = cli.python(cli.write(script)).ok()
    assert result.stdout.splitlines() == [
        "AssertionError() [[1]]",
        str([(25_000_000, 3.0, 3.0)] * 2),
        "1.0 False",
    ]


def test_launchers_that_join_get_their_own_ranks_values(cli, lab):
    script = """
        import sys, rankrun
        launcher = rankrun.Launcher(
            nnodes=2, node_rank=int(sys.argv[1]), master_addr="node1", nproc_per_node=2, backend=None
        )
        print(launcher.run(lambda: rankrun.current().rank))
    """
    cli.write(script)
    prefixes = [lab.command(node, []) for node in ("node1", "node2")]
    jobs = [cli.start("script.py", node, command=[sys.executable], prefix=prefixes[node]) for node in (1, 0)]
    assert [job.wait().ok().stdout for job in jobs] == ["[None, None, 2, 3]\n", "[0, 1, None, None]\n"]


def test_a_renumbered_node_keeps_no_value_from_an_earlier_attempt(cli, port):
    script = f"""
        import atexit, os, pathlib, signal, time, rankrun

        def work(launcher):
            rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
            if (rank, attempt) == ("2", "0"):
                atexit.register(pathlib.Path("returned").touch)
            if (rank, attempt) == ("1", "0"):
                while not os.path.exists("returned"):
                    time.sleep(0.01)
                os.kill(launcher, signal.SIGKILL)
                time.sleep(100)
            return attempt

        meeting = dict(nnodes=3, rdzv_backend="c10d", rdzv_endpoint="localhost:{port}", max_restarts=1)
        print(rankrun.Launcher(backend=None, timeout=100, **meeting).run(work, os.getpid()))
    """
    cli.write(script)
    jobs = [cli.start("script.py", command=[sys.executable]) for _ in range(3)]
    [killed] = until(lambda: [job for job in jobs if not alive(job.pid)], "rank 1 to kill its launcher")
    assert killed.wait().returncode == -signal.SIGKILL
    jobs[jobs.index(killed)] = cli.start("script.py", command=[sys.executable])
    assert {job.wait().ok().stdout for job in jobs} == {
        "['1', None, None]\n",
        "[None, '1', None]\n",
        "[None, None, '1']\n",
    }
