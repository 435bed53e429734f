"""Starts the agent's child processes and collects their exit statuses."""

import os
import resource
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence

from rankrun._agent.resources import descriptor_limit
from rankrun._base import install, kernel

OnExit = Callable[[int], object]  # takes the exit code, or minus the signal


class Children:
    def __init__(self) -> None:
        self._watchers: dict[int, OnExit] = {}
        self._unclaimed: dict[int, int] = {}
        self._forking: set[object] = set()
        self.any = False
        self.memory = 0  # for a watcher: the most bytes that its child had resident
        # The agent holds descriptors for every rank. Ranks get the user's own limit back.
        self.user_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limit = descriptor_limit()
        resource.setrlimit(resource.RLIMIT_NOFILE, (self.limit, self.user_limit[1]))

    def spawn(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, stdio: Sequence[int], keep: int = -1
    ) -> int:
        """Starts a process in a session of its own, which dies with the agent. Raises OSError."""
        agent = os.getpid()
        failure, report = os.pipe()
        with open(failure, "rb", buffering=0) as reader:
            try:
                pid = os.fork()
                if pid == 0:
                    try:
                        kernel.die_with(agent)
                        self._exec(argv, env, cwd, stdio, keep)
                    except OSError as error:
                        os.write(report, b"%d" % (error.errno or 0))
                    finally:
                        os._exit(127)
            finally:
                os.close(report)
            if number := reader.read():
                raise OSError(int(number), os.strerror(int(number)))
        self.any = True
        return pid

    def spawn_helper(
        self, python: str, role: str, env: Mapping[str, str], cwd: str, stdio: Sequence[int], control: int,
        title: Sequence[str],
    ) -> int:  # fmt: skip
        """Starts a template or a cold rank, with room on its command line for the rank's own."""
        argv = [python, "-u", install.BOOT_FILE, role, str(control)]
        room = min(_length(title), 100_000) - _length(argv) - 1
        return self.spawn([*argv, " " * room] if room >= 0 else argv, env, cwd, stdio, control)

    def watch(self, pid: int, on_exit: OnExit) -> None:
        if pid in self._unclaimed:
            self.memory = 0
            on_exit(self._unclaimed.pop(pid))
        else:
            self._watchers[pid] = on_exit

    def expect_adoptions(self, template: object, expecting: bool) -> None:
        """Keeps unknown children's statuses meanwhile: a forked rank can end before its pid is known."""
        (self._forking.add if expecting else self._forking.discard)(template)
        if not self._forking:
            self._unclaimed.clear()

    def reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.any = False
                return
            if pid == 0:
                return
            if on_exit := self._watchers.pop(pid, None):
                self.memory = usage.ru_maxrss * (1024 if kernel.LINUX else 1)
                on_exit(os.waitstatus_to_exitcode(status))
            elif self._forking:
                self._unclaimed[pid] = os.waitstatus_to_exitcode(status)

    def _exec(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, stdio: Sequence[int], keep: int
    ) -> None:
        os.setsid()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        for number, fd in enumerate(stdio):
            os.dup2(fd, number)
        if keep >= 0:
            os.set_inheritable(keep, True)
            signal.signal(kernel.DUMP_SIGNAL, signal.SIG_IGN)  # until the rank has its handler
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # a starting Python can swallow it
        os.chdir(cwd)
        # execvpe would search too, but encodes the whole environment for every folder that it tries.
        # get_exec_path may import a module, for which the lower limit can leave no room.
        file = argv[0] if os.sep in argv[0] else find_program(argv[0], os.get_exec_path(env)) or argv[0]
        resource.setrlimit(resource.RLIMIT_NOFILE, self.user_limit)
        os.execvpe(file, list(argv), env)


def find_program(name: str, folders: Iterable[str]) -> str | None:
    for folder in folders:
        if os.access(file := os.path.join(folder, name), os.X_OK) and not os.path.isdir(file):
            return file
    return None


def _length(words: Sequence[str]) -> int:
    return sum(len(os.fsencode(word)) + 1 for word in words)
