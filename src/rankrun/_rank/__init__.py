"""Runs inside a Python rank: before its program, beside it and after it.

Being inside lets rankrun learn a failure's cause before any peer can fail of it, and ask a live rank what it
is doing. `main` is the path of a rank from start to end.

    link                    the connection to the agent, and the thread that answers on it
    program                 runs a script, a module or a front door's entry function
    function, pickles       the entry for Launcher.run, and the way back for values and exceptions
    store, store_host       the job's TCPStore
    group/                  rankrun.init(), which starts the process group
    reporting               tells the driver of an uncaught exception
    failure, stack, threads describe an exception, a live stack and the native threads
    exit/                   ends the rank without losing what Python would have saved
    wrapped/                the same link for a Python that a --no-python command runs
    shims/                  every patch of torch or Python

A cold rank imports much of this before its program, so only `group.meeting` imports torch at the top.
"""
