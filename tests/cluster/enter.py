"""A script that runs a command in the namespaces of a process, and stands in for it outside.

    enter.py PID [NAME=value]... -- COMMAND...

Joining a PID namespace takes a fork. So that the caller need not care, signals are passed on, the command
dies with this process, and this process ends the way that the command did.
"""

import os
import resource
import signal
import sys

import kernel

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def become(argv: list[str], env: dict[str, str]) -> None:
    kernel.die_with_parent()
    if not os.isatty(0):
        os.setpgid(0, 0)  # Or a signal to the caller's group would arrive twice.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which exec would pass on.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def main(pid: str, *words: str) -> int:
    divider = words.index("--")
    folder = os.getcwd()
    kernel.join(int(pid))
    os.chdir(folder)
    awaited = PASSED_ON | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if child == 0:
        become(list(words[divider + 1 :]), dict(word.split("=", 1) for word in words[:divider]))
    os.closerange(0, 3)  # The command alone decides when its pipes close.
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        info = signal.sigwaitinfo(awaited)
        # A positive code marks the kernel's own signals, and a terminal's reach the command directly.
        if info.si_signo != signal.SIGCHLD and info.si_code <= 0:
            os.kill(child, info.si_signo)
    code = os.waitstatus_to_exitcode(ended[1])
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    return code


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
