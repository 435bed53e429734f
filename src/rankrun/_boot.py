"""Starts one of rankrun's helper processes: python _boot.py agent|usher|daemon|template|rank ARGUMENTS.

It is run by its path, so that the helper has the same rankrun as its starter, and nothing from the working
folder can stand in for a standard module. On another machine, _transport/stub.py imports it instead.
"""

import os
import sys

_ROLES = {
    "agent": "rankrun._agent.main",
    "usher": "rankrun._agent.usher",
    "daemon": "rankrun._agent.daemon",
    "template": "rankrun._warm.template",
    "rank": "rankrun._rank.main",
}


def main() -> None:
    import signal

    # A Ctrl-C before the program runs must not show a traceback of ours.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    from rankrun._base.lazy import importing

    role, *arguments = sys.argv[1:]
    # Images often set PYTHONDONTWRITEBYTECODE, and no installer has compiled a copy that a driver sent.
    if is_forbidden := sys.dont_write_bytecode:
        from rankrun._base import install

        sys.dont_write_bytecode = not install.is_copy()
    with importing():
        module = __import__(_ROLES[role], fromlist=["main"])
    sys.dont_write_bytecode = is_forbidden
    module.main(arguments)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    __import__("rankrun")
    del sys.path[0]
    main()
