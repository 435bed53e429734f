"""Looking ahead leaves no trace: nothing that the program does happens an extra time."""

import os
import socket
import time

import pytest
from support.warm_and_cold import project

__all__ = ["project"]

slow, torch = pytest.mark.slow, pytest.mark.torch
EFFECTS = [
    "open('made', 'x').write('a')",
    "os.mkdir('made')",
    "import ctypes; libc = ctypes.CDLL(None)\n"
    "libc.write(libc.open(b'made', os.O_CREAT | os.O_APPEND | 1, 0o600), b'a', 1)",
    "os.system('echo a >> made')",
    "print('a'); print('b', file=sys.stderr); os.write(1, b'c\\n'); os.write(2, b'd\\n')",
    *(
        pytest.param(effect, marks=slow)
        for effect in (
            "open('/dev/stdout', 'a').write('a\\n')",
            "os.symlink('target', 'made')",
            "import sqlite3; sqlite3.connect('made').execute('create table it (a)')",
            "import subprocess; subprocess.run('echo a >> made', shell=True)",
            "import threading; threading.Thread(target=lambda: open('made', 'a').write('a')).start()",
            "import atexit; atexit.register(lambda: open('made', 'a').write('a'))",
            "try: os.mkdir('made')\nexcept BaseException: print('refused')\nfinally: os.mkdir('last')",
        )
    ),
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_between_two_imports_happens_once(project, effect):
    project.library("first")
    project.library("second")
    project.program("import first", effect, "import second")
    assert "first" in project.compare(n=1, runs=1)[0].shared


@pytest.mark.parametrize("effect", ["os.remove(file)", "os.rename(file, file + '.old')"])
def test_what_can_be_done_only_once_is_left_to_the_rank(project, effect):
    project.library("lib")
    project.write("ticket", "")
    project.program("file = '../ticket'", effect, "import lib")
    assert project.run(n=1).seen == (0, [], [], {})


@slow
@pytest.mark.parametrize(
    ("module", "save"),
    [
        pytest.param("torch", "torch.save(torch.ones(1), name)", marks=torch),
        ("h5py", "h5py.File(name, 'w').close()"),
    ],
)
def test_a_native_writer_writes_once(project, module, save):
    pytest.importorskip(module)
    project.library("lib")
    project.program(f"import {module}", "name = f'saved{os.getpid()}'", save, "import lib")
    run = project.run(n=1)
    assert len(run.seen.files) == 1 and module in run.start["preloaded"], run


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_a_server_hears_of_each_rank_once(project, kind):
    project.library("lib")
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen(16)
        send = f"it = socket.socket(type={int(kind)}); it.connect({server.getsockname()}); it.send(b'a')"
        project.program("import socket", send, "import lib")
        assert project.run().seen.status == 0
        take = (lambda: server.accept()[0].close()) if kind == socket.SOCK_STREAM else lambda: server.recv(1)
        take(), take()
        with pytest.raises(BlockingIOError):
            take()


@pytest.mark.parametrize(
    "read", ["input()", "os.read(0, 5).decode()", "open('/dev/stdin').readline().strip()"]
)
def test_input_is_left_for_the_rank(project, read):
    project.library("lib", "SEEN = os.environ['LIB_MODE']")
    project.program(f"os.environ['LIB_MODE'] = {read}", "import lib; print(lib.SEEN)")
    assert project.run(n=1, input="typed\n").printed == ["typed"]


def test_a_library_that_asks_a_question_gets_the_ranks_input(project):
    project.library("lib", "SEEN = sys.stdin.readline().strip()")
    project.program("import lib; print(lib.SEEN)")
    assert project.run(n=1, input="typed\n").printed == ["typed"]


def test_a_fifo_is_opened_once(project):
    os.mkfifo(project.root / "fifo")
    writer = project.cli.start("echo once > fifo", command=["sh", "-c"])
    project.library("lib")
    project.program("print(open('../fifo').read().strip())", "import lib")
    assert project.run(n=1, timeout=30).printed == ["once"]
    writer.wait().ok()


@slow
@pytest.mark.parametrize(
    "wait",
    [
        "while True: pass",
        "sum(range(1 << 60))",
        "time.sleep(600)",
        "threading.Event().wait(600)",
        "import select; select.select([], [], [], 600)",
        "import signal; signal.signal(signal.SIGPROF, signal.SIG_IGN)\n while True: pass",
    ],
)
def test_a_long_wait_or_computation_is_not_sat_through_first(project, wait):
    project.library("lib")
    project.program("import lib, threading, time", "print('begun')", f"if True:\n {wait}")
    began = time.monotonic()
    job = project.cli.start(project.script, env=project.env).wait_for("begun")
    seconds = time.monotonic() - began
    job.popen.terminate()
    job.wait()
    assert seconds < 12  # the look ahead's last resort is a deadline of 15 s


def test_what_a_library_writes_as_it_is_imported_is_not_written_more_often(project):
    project.library("lib", "with open('log', 'a') as file: file.write('x')")
    project.program("import lib")
    project.compare(n=1, runs=1)
