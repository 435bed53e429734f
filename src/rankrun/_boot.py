"""How rankrun's helpers begin: python _boot.py agent|resident|template|rank ARGUMENTS.

Run by its path, so that the helper has the same rankrun as its starter, and nothing from the
working folder can stand in for a standard module.
"""

import os
import sys

FILE = os.path.abspath(__file__)
HOME = os.path.dirname(os.path.dirname(FILE))  # the entry of sys.path that has this rankrun


def main() -> None:
    import signal

    # A Ctrl-C before the program runs must not show a traceback of ours.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    from rankrun._lazy import importing

    role, *arguments = sys.argv[1:]
    with importing():
        module = __import__(f"rankrun._{role}.main", fromlist=["main"])
    module.main(arguments)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    sys.path.insert(0, HOME)
    __import__("rankrun")
    del sys.path[0]
    main()
