"""breakpoint() and pytest --pdb, on a real pseudo-terminal."""

import fcntl
import os
import select
import sys
import termios

import pytest
from support.waiting import until

SCRIPT = """
    import os, sys
    rank = int(os.environ["RANK"])
    secret = 4200 + rank
    if str(rank) in sys.argv:
        breakpoint()
        print("resumed", rank, secret)
    print("done", rank)
"""


class Terminal:
    def __init__(self, cli):
        self._cli, self._unread = cli, ""
        self._master, self._slave = os.openpty()
        self.seen = ""

    def start(self, *words, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        take = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        self.job = self._cli.start(*words, preexec_fn=take, **streams | options)

    def expect(self, text):
        """Returns what came before it."""
        try:
            until(lambda: self._read() or text in self._unread, repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error}, in:\n{self.seen}") from None
        before, _, self._unread = self._unread.partition(text)
        return before

    def prompt(self):
        self.expect("(Pdb rank ")
        return int(self.expect(") "))

    def type(self, text):
        os.write(self._master, text.encode())

    def wait(self):
        until(lambda: self._read() or self.job.popen.poll() is not None, "the job's end")
        self._read()
        return self.job.popen.returncode

    def close(self):
        os.close(self._master)
        os.close(self._slave)

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            text = os.read(self._master, 1 << 16).decode(errors="replace")
            self.seen += text
            self._unread += text


@pytest.fixture
def terminal(cli):
    made = Terminal(cli)
    yield made
    made.close()


def converse(terminal, rank):
    assert terminal.prompt() == rank
    terminal.type("p secret\n")
    terminal.expect(str(4200 + rank))
    assert terminal.prompt() == rank
    terminal.type("!secret = 'changed'\nc\n")


def test_a_filtered_rank_gets_the_terminal(cli, terminal):
    terminal.start("-n", 3, "--local-ranks-filter", 0, "--log-dir", "logs", cli.write(SCRIPT), 2)
    converse(terminal, 2)
    assert terminal.wait() == 0, terminal.seen
    assert "script.py(" in terminal.seen and "done 2" not in terminal.seen
    assert "resumed 2 changed" in (cli.folder / "logs" / "rank-2.log").read_text()


def test_the_prompt_reaches_the_terminal_when_all_output_is_redirected(cli, terminal):
    with open(cli.folder / "out", "w") as out:
        terminal.start("-n", 2, cli.write(SCRIPT), 1, stdout=out, stderr=out)
    converse(terminal, 1)
    assert terminal.wait() == 0 and "Pdb" not in (cli.folder / "out").read_text()


def test_several_ranks_take_turns(cli, terminal):
    terminal.start("-n", 3, cli.write(SCRIPT), 0, 1, 2)
    turns = []
    for _ in range(3):
        turns.append(terminal.prompt())
        terminal.type("p secret\n")
        terminal.expect(str(4200 + turns[-1]))
        assert terminal.prompt() == turns[-1]
        terminal.type("c\n")
    assert terminal.wait() == 0 and sorted(turns) == [0, 1, 2]


def test_a_step_that_needs_another_rank_passes_the_turn_on(cli, terminal):
    script = cli.write(
        """
        import os
        mode = "rw"[int(os.environ["RANK"])]
        breakpoint()
        open("fifo", mode).close()
        pass
        """
    )
    os.mkfifo(cli.folder / "fifo")
    terminal.start("-n", 2, script)
    first = rank = terminal.prompt()
    while rank == first:
        terminal.type("n\n")
        rank = terminal.prompt()
    terminal.type("c\n")
    assert terminal.prompt() == first
    terminal.type("c\n")
    assert terminal.wait() == 0, terminal.seen


def test_interact_has_the_terminal_too(cli, terminal):
    terminal.start("-n", 2, cli.write(SCRIPT), 1)
    terminal.prompt()
    terminal.type("interact\n")
    terminal.expect(">>> ")
    terminal.type("secret + 1\n")
    terminal.expect("4202")
    terminal.expect(">>> ")
    terminal.type("\x04")
    converse(terminal, 1)
    assert terminal.wait() == 0 and "resumed 1 changed" in terminal.seen


@pytest.mark.slow
def test_timers_pause_in_the_debugger(cli, terminal):
    terminal.start("-n", 2, "--timeout", 3, "--hang-timeout", 1, cli.write(SCRIPT), 1)
    terminal.prompt()
    terminal.type("import time; time.sleep(3.5); print('awake'.upper())\n")
    terminal.expect("AWAKE")
    terminal.type("c\n")
    assert terminal.wait() == 0, terminal.seen


@pytest.mark.slow
@pytest.mark.torch
def test_a_thread_at_its_prompt_is_no_deadlock(cli, terminal):
    script = cli.write(
        """
        import threading, torch.distributed as dist
        dist.init_process_group("gloo")
        side = dist.new_group()
        def debugged():
            breakpoint()
            dist.barrier(side)
        dist.barrier(side) if dist.get_rank() else threading.Thread(target=debugged).start()
        dist.barrier()
        """
    )
    terminal.start("-n", 2, script)
    terminal.prompt()
    cli.run(3.5, command=["sleep"])  # more than a proof takes
    terminal.type("c\n")
    assert terminal.wait() == 0, terminal.seen


@pytest.mark.parametrize("keys", ["q\n", "\x04", "\x03"], ids=["q", "end of input", "Ctrl-C"])
def test_quitting_ends_the_job_cleanly(cli, terminal, keys):
    terminal.start("-n", 3, "--max-restarts", 2, "--log-dir", "logs", cli.write(SCRIPT), 0, 1, 2)
    terminal.prompt()
    terminal.type(keys)
    assert terminal.wait() == 130, terminal.seen
    assert (
        "Traceback" not in terminal.seen
        and "BdbQuit" not in terminal.seen
        and "resumed 0" not in terminal.seen
    )
    assert (cli.report()["status"], cli.report()["attempts"]) == ("interrupted", [])


def test_a_rank_that_dies_at_its_prompt_passes_the_turn_on(cli, terminal):
    terminal.start("-n", 2, cli.write(SCRIPT), 0, 1)
    terminal.prompt()
    terminal.type("os._exit(7)\n")
    terminal.prompt()
    terminal.type("c\n")
    assert terminal.wait() == 7, terminal.seen


def test_without_a_terminal_a_breakpoint_says_so_once_and_goes_on(cli):
    result = cli.run("-n", 2, cli.write(SCRIPT), 0, 1).ok()
    assert result.stdout.count("resumed") == 2
    assert result.stderr.count("not a terminal") == 1 and "script.py:" in result.stderr


def test_a_breakpoint_in_a_forked_worker_says_so_and_goes_on(cli):
    code = "import os\nif os.fork(): os.wait()\nelse:\n    breakpoint()\n    print('on')"
    result = cli.run("-c", code).ok()
    assert result.stdout == "on\n" and "not one that it forked" in result.stderr


def test_pythonbreakpoint_is_honoured(cli):
    assert cli.run(cli.write(SCRIPT), 0, env={"PYTHONBREAKPOINT": "0"}).ok().stderr == ""


def test_a_function_on_a_launcher(cli, terminal):
    script = cli.write(
        """
        import rankrun
        def work():
            secret = 4200 + rankrun.current().rank
            if secret == 4201:
                breakpoint()
            return secret
        print(rankrun.Launcher(2, backend=None).run(work))
        """
    )
    terminal.start(script, command=[sys.executable])
    converse(terminal, 1)
    assert terminal.wait() == 0 and "[4200, 'changed']" in terminal.seen, terminal.seen


@pytest.mark.parametrize(
    "line, option, code", [("assert rank == 0", "--pdb", 1), ("if rank: breakpoint()", "-q", 0)]
)
def test_pytest_opens_in_the_ranks_own_frame(cli, terminal, line, option, code):
    cli.write(
        f"""
        import pytest
        @pytest.mark.ranks(2, backend=None)
        def test_it(rank):
            secret = 4200 + rank
            {line}
            return None
        def test_after():
            pass
        """,
        "test_it.py",
    )
    terminal.start("-m", "pytest", "-p", "no:cacheprovider", option, command=[sys.executable])
    converse(terminal, 1)
    assert terminal.wait() == code and " passed" in terminal.seen, terminal.seen


def test_a_remote_rank(cli, terminal, cluster):
    terminal.start("--hosts", "node1,node2", cli.write(SCRIPT), 0, 1, prefix=cluster.command("login", []))
    for _ in range(2):
        rank = terminal.prompt()
        terminal.type("p os.uname().nodename\n")
        terminal.expect(f"'node{rank + 1}'")
        terminal.type("c\n")
        terminal.prompt()
    assert terminal.wait() == 0, terminal.seen


def test_the_stack_holds_only_the_programs_frames(cli, terminal):
    terminal.start("-n", 1, cli.write(SCRIPT), 0)
    terminal.prompt()
    terminal.type("where\n")
    shown = terminal.expect("(Pdb rank 0) ")
    terminal.type("c\n")
    assert terminal.wait() == 0 and "script.py(" in shown and "/rankrun/_" not in shown, shown
