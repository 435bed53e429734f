"""Runs one test on ranks and merges their results, for the pytest plugin and the unittest decorator.

The process that runs the suite is the *caller*. It starts a job whose ranks are *workers*, and gives them
one *order* at a time. Start with `protocol`, which shows one test's exchange.

    pytest/, unittest/    the two front ends, each with a caller's side and a rank's side
    pool                  finds workers for a test: those kept by `reuse=True`, or new ones
    worker_job            gives one job's workers an order, and gathers what comes of it
    tracker               answers the workers during an order, and keeps its time limit
    results, wording      decide which rank's result leads, and what is said of the others
    worker                the rank's side of the protocol
    shims/                all that relies on the insides of other projects
"""
